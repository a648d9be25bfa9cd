#include "graphs.h"

#include <queue>
#include <utility>

#include "copies.h"
#include "events.h"
#include "kernels.h"
#include "runs.h"

namespace cotenant {
namespace {

std::shared_ptr<CUgraph_st> clone(CUgraph graph) {
    CUgraph copy;
    if (REAL(cuGraphClone)(&copy, graph))
        throw Error("a CUDA graph with conditional, allocation or device-updatable nodes cannot be confined");
    return {copy, REAL(cuGraphDestroy)};
}

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
    size_t count = 0;
    CHECKED(cuGraphGetNodes, graph, nullptr, &count);
    std::vector<CUgraphNode> nodes(count);
    if (count) CHECKED(cuGraphGetNodes, graph, nodes.data(), &count);
    return nodes;
}

// Returns the nodes in the order in which cuGraphExecUpdate pairs them: from those that nothing follows, back through
// each node's list of dependencies.
std::vector<CUgraphNode> in_update_order(CUgraph graph) {
    const std::vector<CUgraphNode> nodes = nodes_of(graph);
    std::unordered_map<CUgraphNode, std::vector<CUgraphNode>> inputs;
    std::set<CUgraphNode> unlisted;
    for (const CUgraphNode node : nodes) {
        size_t count = 0;
        CHECKED(cuGraphNodeGetDependencies, node, nullptr, nullptr, &count);
        std::vector<CUgraphNode>& own = inputs[node] = std::vector<CUgraphNode>(count);
        std::vector<CUgraphEdgeData> kinds(count);
        if (count) CHECKED(cuGraphNodeGetDependencies, node, own.data(), kinds.data(), &count);
        unlisted.insert(own.begin(), own.end());
    }
    std::vector<CUgraphNode> ordered;
    for (const CUgraphNode node : nodes)
        if (!unlisted.count(node)) ordered.push_back(node);
    for (size_t next = 0; next < ordered.size(); ++next)
        for (const CUgraphNode input : inputs[ordered[next]])
            if (unlisted.erase(input)) ordered.push_back(input);
    return ordered;
}

// Returns the nodes in an order that respects every edge, each with whether it may start before the last has ended.
std::vector<std::pair<CUgraphNode, bool>> in_order(CUgraph graph) {
    const std::vector<CUgraphNode> nodes = nodes_of(graph);
    size_t count = 0;
    CHECKED(cuGraphGetEdges, graph, nullptr, nullptr, nullptr, &count);
    std::vector<CUgraphNode> from(count), to(count);
    std::vector<CUgraphEdgeData> kinds(count);
    if (count) CHECKED(cuGraphGetEdges, graph, from.data(), to.data(), kinds.data(), &count);
    struct Links {
        size_t number = 0, inputs = 0, waiting = 0;
        CUgraphNode programmatic = nullptr;
        std::vector<CUgraphNode> outputs;
    };
    std::unordered_map<CUgraphNode, Links> links;
    for (size_t edge = 0; edge < count; ++edge) {
        links[from[edge]].outputs.push_back(to[edge]);
        Links& target = links[to[edge]];
        target.waiting = ++target.inputs;
        if (kinds[edge].type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) target.programmatic = from[edge];
    }
    std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
    for (size_t number = 0; number < nodes.size(); ++number) {
        links[nodes[number]].number = number;
        if (!links[nodes[number]].inputs) ready.push(number);
    }
    std::vector<std::pair<CUgraphNode, bool>> ordered;
    while (!ready.empty()) {
        const CUgraphNode node = nodes[ready.top()];
        ready.pop();
        const Links& own = links[node];
        ordered.emplace_back(node, own.inputs == 1 && own.programmatic == ordered.back().first);
        for (const CUgraphNode next : own.outputs)
            if (!--links[next].waiting) ready.push(links[next].number);
    }
    return ordered;
}

std::vector<CUlaunchAttribute> attributes_of(CUgraphNode node) {
    std::vector<CUlaunchAttribute> attributes;
    for (const CUlaunchAttributeID id : {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                         CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE}) {
        CUlaunchAttribute attribute{id, {}, {}};
        // The first word of each is 0 by default.
        if (!REAL(cuGraphKernelNodeGetAttribute)(node, id, &attribute.value) && attribute.value.cooperative)
            attributes.push_back(attribute);
    }
    return attributes;
}

}  // namespace

struct Graph::Steps {
    // Some launches in a row, or else one other node.
    struct Step {
        std::vector<Launch> launches{};
        CUDA_HOST_NODE_PARAMS host{};
        CUevent recorded = nullptr, awaited = nullptr;
        std::unique_ptr<Runs> runs = std::make_unique<Runs>();
    };

    Steps(const Copy& graph, const Overrides& overrides) : graphs{graph} {
        const bool has_overrides = !overrides.disabled.empty() || !overrides.children.empty();
        const auto nodes = has_overrides ? in_update_order(graph.get()) : std::vector<CUgraphNode>();
        for (const size_t place : overrides.disabled) disabled.insert(nodes.at(place));
        for (const auto& [place, child] : overrides.children)
            children[nodes.at(place)] = child.get(), graphs.push_back(child);
        read(graph.get());
        // Graphs that differ in any launch, as those for two batch sizes do, share no timings.
        uint64_t whole = 0, before = 0;
        for (const Step& step : all)
            for (const Launch& launch : step.launches) whole = mixed(whole, launch.key);
        for (Step& step : all)
            for (Launch& launch : step.launches)
                launch.key = mixed(mixed(launch.key, whole), std::exchange(before, uint64_t(launch.function)));
    }

    void read(CUgraph from) {
        for (const auto& [node, is_programmatic] : in_order(from)) {
            CUgraphNodeType type;
            CHECKED(cuGraphNodeGetType, node, &type);
            if (disabled.count(node)) is_after_gap = true;
            else if (const auto replaced = children.find(node); replaced != children.end()) read(replaced->second);
            else if (CUgraph child; type == CU_GRAPH_NODE_TYPE_GRAPH)
                CHECKED(cuGraphChildGraphNodeGetGraph, node, &child), read(child);
            else if (type == CU_GRAPH_NODE_TYPE_KERNEL) add(read_kernel_node(node, is_programmatic));
            else if (CUDA_MEMSET_NODE_PARAMS set{}; type == CU_GRAPH_NODE_TYPE_MEMSET)
                CHECKED(cuGraphMemsetNodeGetParams, node, &set), add(memset_launch(set));
            else if (CUDA_MEMCPY3D copy{}; type == CU_GRAPH_NODE_TYPE_MEMCPY)
                CHECKED(cuGraphMemcpyNodeGetParams, node, &copy), add(copy_launch(copy));
            else if (type == CU_GRAPH_NODE_TYPE_HOST) CHECKED(cuGraphHostNodeGetParams, node, &all.emplace_back().host);
            else if (type == CU_GRAPH_NODE_TYPE_EVENT_RECORD)
                CHECKED(cuGraphEventRecordNodeGetEvent, node, &all.emplace_back().recorded);
            else if (type == CU_GRAPH_NODE_TYPE_WAIT_EVENT)
                CHECKED(cuGraphEventWaitNodeGetEvent, node, &all.emplace_back().awaited);
            else if (type != CU_GRAPH_NODE_TYPE_EMPTY)
                throw Error("a CUDA graph with a node of type " + std::to_string(type) + " cannot be confined");
        }
    }

    Launch read_kernel_node(CUgraphNode node, bool is_programmatic) {
        CUDA_KERNEL_NODE_PARAMS kernel{};
        CHECKED(cuGraphKernelNodeGetParams, node, &kernel);
        std::vector<CUlaunchAttribute> attributes = attributes_of(node);
        is_cooperative |= !attributes.empty() && attributes[0].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        const CUlaunchConfig config{
            kernel.gridDimX,  kernel.gridDimY,       kernel.gridDimZ, kernel.blockDimX,  kernel.blockDimY,
            kernel.blockDimZ, kernel.sharedMemBytes, nullptr,         attributes.data(), unsigned(attributes.size())};
        Launch launch = read_kernel(kernel.func ? kernel.func : CUfunction(kernel.kern), config, kernel.kernelParams,
                                    kernel.extra, 0)
                            .launch;
        return launch.is_programmatic = is_programmatic, launch;
    }

    // A kernel starts early only beside the one that it follows in the graph. It counts on all earlier work's end.
    void add(Launch launch) {
        if (all.empty() || all.back().launches.empty()) all.emplace_back(), is_after_gap = true;
        if (std::exchange(is_after_gap, false)) launch.may_chain = launch.is_programmatic = false;
        all.back().launches.push_back(std::move(launch));
    }

    std::vector<Copy> graphs;  // which hold the program's user objects
    std::set<CUgraphNode> disabled;
    std::map<CUgraphNode, CUgraph> children;
    bool is_after_gap = false;
    std::vector<Step> all;
    bool is_cooperative = false;  // then it may not fit a partition
    bool has_run = false;
};

Graph::Graph(CUgraph original) : first_copy_(clone(original)), copy_(first_copy_) {}

// A disabled node stays so.
void Graph::update(CUgraph graph) {
    const std::lock_guard lock(mutex_);
    copy_ = clone(graph), overrides_.children.clear(), steps_.reset();
}

size_t Graph::place_of(CUgraphNode original) {
    CUgraphNode node;
    CHECKED(cuGraphNodeFindInClone, &node, original, first_copy_.get());
    if (first_nodes_.empty()) first_nodes_ = in_update_order(first_copy_.get());
    return size_t(std::find(first_nodes_.begin(), first_nodes_.end(), node) - first_nodes_.begin());
}

int Graph::change(CUgraphNode original, const std::function<int(CUgraphNode)>& set) {
    const std::lock_guard lock(mutex_);
    steps_.reset();
    if (copy_ != first_copy_) return set(in_update_order(copy_.get()).at(place_of(original)));
    CUgraphNode node;
    CHECKED(cuGraphNodeFindInClone, &node, original, copy_.get());
    return set(node);
}

void Graph::set_child(CUgraphNode original, CUgraph child) {
    const std::lock_guard lock(mutex_);
    Copy copy = clone(child);
    overrides_.children[place_of(original)] = std::move(copy), steps_.reset();
}

void Graph::set_enabled(CUgraphNode original, bool is_enabled) {
    const std::lock_guard lock(mutex_);
    const size_t place = place_of(original);
    if (is_enabled ? overrides_.disabled.erase(place) : overrides_.disabled.insert(place).second) steps_.reset();
}

CUresult Graph::launch(Session& session, CUstream stream) {
    const std::lock_guard lock(mutex_);
    if (!steps_) steps_ = std::make_shared<Steps>(copy_, overrides_);
    const auto submit = [&](const std::shared_ptr<Operation>& operation, bool is_watched = false) {
        if (last_) operation->after = {last_};
        return session.submit(stream, last_ = operation, is_watched);
    };
    if (steps_->all.empty()) return submit(new_operation(Operation::kInstant));  // it still follows the last launch
    for (const Steps::Step& step : steps_->all) {
        // An event's node needs an operation before and after it, to keep its place among the graph's launches.
        const auto operation = new_operation(!step.launches.empty() ? Operation::kLaunches
                                             : step.host.fn         ? Operation::kOpenEnded
                                                                    : Operation::kInstant);
        operation->owner = steps_, operation->next = step.launches.data(),
        operation->end = operation->next + step.launches.size();
        if (!steps_->is_cooperative) operation->runs = step.runs.get();
        if (const CUDA_HOST_NODE_PARAMS host = step.host; host.fn) {
            operation->call = [host](CUstream on) { return REAL(cuLaunchHostFunc)(on, host.fn, host.userData); };
            operation->may_wait_for_host = true;
        }
        if (const CUresult status = submit(operation, steps_->is_cooperative && !steps_->has_run)) return status;
        if (!step.recorded && !step.awaited) continue;
        const CUresult status = step.recorded ? record_event(session, stream, step.recorded)
                                              : wait_for_event(session, stream, step.awaited);
        if (status) return status;
        submit(new_operation(Operation::kInstant));
    }
    return steps_->has_run = true, CUDA_SUCCESS;
}

}  // namespace cotenant
