// A graph runs where it was captured, whatever stream it is launched on. So the shim reads each graph into a list of
// steps, and queues those.
#pragma once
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

private:
    struct Steps;

    std::mutex mutex_;
    std::shared_ptr<CUgraph_st> first_copy_, copy_;
    std::shared_ptr<Steps> steps_;     // a launch keeps those that it began with
    std::shared_ptr<Operation> last_;  // one launch of a graph follows another, on any streams
};

}  // namespace cotenant
