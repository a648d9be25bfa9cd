// A graph runs where it was captured, whatever stream it is launched on. So the shim reads each graph into a list of
// steps, and queues those.
#pragma once
#include <map>
#include <set>

#include "session.h"

namespace cotenant {

class Graph {
public:
    explicit Graph(CUgraph original);

    CUresult launch(Session& session, CUstream stream);
    // Follows cuGraphExecUpdate. Nodes are still named by the graph that was instantiated.
    void update(CUgraph graph);
    // Calls `set` with the copy of a node, to set its parameters.
    int change(CUgraphNode original, const std::function<int(CUgraphNode)>& set);
    void set_child(CUgraphNode original, CUgraph child);
    void set_enabled(CUgraphNode original, bool is_enabled);

private:
    struct Steps;
    using Copy = std::shared_ptr<CUgraph_st>;
    // What the driver lets a program set only in an executable graph. Nodes are named by their place in `copy_`.
    struct Overrides {
        std::map<size_t, Copy> children;
        std::set<size_t> disabled;
    };

    size_t place_of(CUgraphNode original);

    std::mutex mutex_;
    Copy first_copy_, copy_;
    std::vector<CUgraphNode> first_nodes_;  // by their place, once one is asked for
    Overrides overrides_;
    std::shared_ptr<Steps> steps_;     // a launch keeps those that it began with
    std::shared_ptr<Operation> last_;  // one launch of a graph follows another, on any streams
};

}  // namespace cotenant
