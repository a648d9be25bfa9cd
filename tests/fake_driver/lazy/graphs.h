// The fake card's graphs. They are captured, or made of such graphs. Nodes run on the SMs where they were captured.
#pragma once
#include "kernels.h"

struct CUgraphExec_st : CUgraph_st {
    Done last;
};

namespace {

Done run(CUstream stream, const Node& node) {
    Work work;
    if (node.is_disabled) return stream->last;
    switch (node.type) {
        case CU_GRAPH_NODE_TYPE_GRAPH:
            for (const Node& inner : node.child->nodes) run(stream, inner);
            return stream->last;
        case CU_GRAPH_NODE_TYPE_KERNEL: return submit(stream, kernel_work(node));
        case CU_GRAPH_NODE_TYPE_MEMCPY: return submit(stream, {[node] { do_copy(node); }});
        case CU_GRAPH_NODE_TYPE_MEMSET: return submit(stream, {[set = node.set] { do_set(set); }});
        case CU_GRAPH_NODE_TYPE_HOST: return submit(stream, host_work([host = node.host] { host.fn(host.userData); }));
        case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
            live(node.event)->capture = nullptr;
            return node.event->done = submit(stream, work);
        default:
            if (!ignores("events")) work.awaited = {live(node.event)->done};
            return submit(stream, work);
    }
}

template <class Graph>
Graph* clone(CUgraph graph) {
    Graph* const copy = new Graph;
    copy->nodes = live(graph)->nodes;
    for (Node& node : copy->nodes) node.original = &graph->nodes[node.number], node.owner = copy;
    return copy;
}

CUgraphNode find_copy(CUgraph graph, CUgraphNode original) {
    const size_t number = live(original)->number;
    std::deque<Node>& nodes = live(graph)->nodes;
    return number < nodes.size() && nodes[number].original == original ? &nodes[number] : nullptr;
}

}  // namespace

extern "C" {

CUresult cuGraphClone(CUgraph* copy, CUgraph graph) { return give(copy, clone<CUgraph_st>(graph)); }
CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return give(executable, clone<CUgraphExec_st>(graph));
}
CUresult cuGraphDestroy(CUgraph graph) {
    for (Node& node : live(graph)->nodes) node.is_destroyed = true, memset(node.values, kPoison, sizeof node.values);
    return give(&graph->is_destroyed, true);
}
CUresult cuGraphExecDestroy(CUgraphExec executable) { return cuGraphDestroy(executable); }

// The nodes run in a random order that respects the edges.
CUresult cuGraphLaunch(CUgraphExec executable, CUstream named) {
    LOCKED;
    const CUstream stream = find(named);
    TRY(check_uncaptured(stream));
    std::vector<const Node*> order;
    for (const Node& node : live(executable)->nodes) {
        const auto is_input = [&](const Node* each) {
            return std::count(node.inputs.begin(), node.inputs.end(), each->number);
        };
        const size_t num_unrelated = std::find_if(order.rbegin(), order.rend(), is_input) - order.rbegin();
        order.insert(order.end() - card.rng() % (num_unrelated + 1), &node);
    }
    Work first;
    if (!ignores("graphs")) first.awaited = {executable->last};
    submit(stream, first);
    for (const Node* node : order) run(stream, *node);
    return give(&executable->last, stream->last);
}

CUresult cuGraphExecUpdate(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
    std::deque<Node>&nodes = live(executable)->nodes, &others = live(graph)->nodes;
    // Nodes that nothing follows are paired in the order of their creation, and others by their place as a dependency.
    const auto sinks = [](const std::deque<Node>& all) {
        std::set<size_t> found;
        for (const Node& node : all) {
            found.insert(node.number);
            for (const size_t input : node.inputs) found.erase(input);
        }
        return std::vector<size_t>(found.begin(), found.end());
    };
    std::map<size_t, size_t> pairs;
    using Numbers = const std::vector<size_t>&;
    const std::function<bool(Numbers, Numbers)> pair_all = [&](Numbers own, Numbers other) {
        return std::equal(own.begin(), own.end(), other.begin(), other.end(), [&](size_t a, size_t b) {
            if (const auto [known, is_new] = pairs.try_emplace(a, b); !is_new) return known->second == b;
            return nodes[a].type == others[b].type && pair_all(nodes[a].inputs, others[b].inputs);
        });
    };
    if (nodes.size() != others.size() || !pair_all(sinks(nodes), sinks(others)))
        return *info = {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED}, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
    for (Node& node : nodes) {
        const Node before = std::exchange(node, others[pairs.at(node.number)]);
        node.number = before.number, node.inputs = before.inputs;
        node.original = before.original, node.is_disabled = before.is_disabled;
    }
    return give(info, CUgraphExecUpdateResultInfo{});
}
CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* kernel) {
    LOCKED;
    return set_kernel(*live(node), *kernel);
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode original,
                                        const CUDA_KERNEL_NODE_PARAMS* kernel) {
    const CUgraphNode node = find_copy(executable, original);
    return node ? cuGraphKernelNodeSetParams(node, kernel) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphCreate(CUgraph* graph, unsigned) { return give(graph, new CUgraph_st); }
CUresult cuGraphAddChildGraphNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* inputs, size_t count,
                                  CUgraph child) {
    Node& node = live(graph)->nodes.emplace_back();
    node.type = CU_GRAPH_NODE_TYPE_GRAPH, node.number = graph->nodes.size() - 1, node.child = clone<CUgraph_st>(child);
    for (size_t i = 0; i < count; ++i) node.inputs.push_back(inputs[i]->number);
    return give(added, &node);
}
CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* child) { return give(child, live(node)->child); }
CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode original, CUgraph child) {
    const CUgraphNode node = find_copy(executable, original);
    if (!node || !node->child || node->child->nodes.size() != live(child)->nodes.size()) return CUDA_ERROR_INVALID_VALUE;
    return give(&node->child, clone<CUgraph_st>(child));
}
CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode original, CUgraphNodeParams* any) {
    if (any->type != CU_GRAPH_NODE_TYPE_GRAPH) return CUDA_ERROR_NOT_SUPPORTED;
    return cuGraphExecChildGraphNodeSetParams(executable, original, any->graph.graph);
}
CUresult cuGraphNodeSetEnabled(CUgraphExec executable, CUgraphNode original, unsigned is_enabled) {
    const CUgraphNode node = find_copy(executable, original);
    return node && !node->child ? give(&node->is_disabled, !is_enabled) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphNodeFindInClone(CUgraphNode* found, CUgraphNode original, CUgraph copy) {
    return (*found = find_copy(copy, original)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
    const size_t size = live(graph)->nodes.size();
    for (size_t i = 0; nodes && i < std::min(*count, size); ++i)
        nodes[i] = &graph->nodes[size - 1 - i];  // in no useful order
    return give(count, nodes ? std::min(*count, size) : size);
}
CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* kinds, size_t* count) {
    size_t found = 0;
    for (Node& node : live(graph)->nodes) {
        for (const size_t input : node.inputs) {
            if (from && found == *count) return CUDA_SUCCESS;
            if (from) from[found] = &graph->nodes[input], to[found] = &node;
            if (kinds) kinds[found] = {};
            if (kinds && node.is_early && graph->nodes[input].type == CU_GRAPH_NODE_TYPE_KERNEL)
                kinds[found] = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
            ++found;
        }
    }
    return give(count, found);
}
CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode* found, CUgraphEdgeData*, size_t* count) {
    const std::vector<size_t>& inputs = live(node)->inputs;
    for (size_t i = 0; found && i < std::min(*count, inputs.size()); ++i) found[i] = &node->owner->nodes[inputs[i]];
    return give(count, inputs.size());
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) { return give(type, live(node)->type); }
CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* kernel) {
    if (live(node)->type != CU_GRAPH_NODE_TYPE_KERNEL) return CUDA_ERROR_INVALID_VALUE;
    *kernel = node->kernel;
    if (node->packed_size) {
        void* const extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, node->values, CU_LAUNCH_PARAM_BUFFER_SIZE,
                               &node->packed_size, CU_LAUNCH_PARAM_END};
        return give(&kernel->extra, memcpy(node->pointers, extra, sizeof extra));
    }
    for (size_t i = 0; i < kernel->func->parameters.size(); ++i)
        node->pointers[i] = (char*)node->values + kernel->func->parameters[i].first;
    return give(&kernel->kernelParams, node->pointers);
}
CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID id, CUkernelNodeAttrValue* value) {
    *value = {};
    return give(&value->cooperative, live(node)->is_cooperative && id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
}
CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* set) {
    return give(set, live(node)->set);
}
CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* copy) { return give(copy, live(node)->copy); }
CUresult cuGraphHostNodeGetParams(CUgraphNode node, CUDA_HOST_NODE_PARAMS* host) {
    return give(host, live(node)->host);
}
CUresult cuGraphEventRecordNodeGetEvent(CUgraphNode node, CUevent* event) { return give(event, live(node)->event); }
CUresult cuGraphEventWaitNodeGetEvent(CUgraphNode node, CUevent* event) { return give(event, live(node)->event); }
}
