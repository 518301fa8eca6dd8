// Graphs, their capture, and the driver's calls that a capture forbids or absorbs.

#include <algorithm>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "runtime.hpp"

// The work of all captured streams. The order of the calls is one that every dependency allows.
struct CUgraph_st {
    std::vector<stand_in::Work> work;
    // Each executable shares the user objects of its graph.
    std::vector<std::shared_ptr<void>> objects;
};

// One piece of captured work. It is never freed.
struct CUgraphNode_st {
    std::vector<CUgraphNode> dependencies;
};

struct CUuserObject_st {
    std::shared_ptr<void> object;
};

struct CUgraphExec_st : CUgraph_st {};

namespace stand_in {
namespace {

struct Capture {
    unsigned long long id;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    int device;
    cudaGraph_t graph;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
    // The nodes that the next work of each stream, or a wait for each event, comes after.
    std::map<void *, std::vector<CUgraphNode>> ends = {};
};

struct Captures {
    std::map<CUstream, std::shared_ptr<Capture>> of_streams;
    // The events that were last recorded in a capture.
    std::map<CUevent, std::shared_ptr<Capture>> of_events;
    std::map<cudaGraphConditionalHandle, bool> conditions;
    unsigned long long last_id = 0;
};

Captures &captures() { return lasting<Captures>(); }

template <typename Key>
std::shared_ptr<Capture> find(const std::map<Key, std::shared_ptr<Capture>> &all, Key key) {
    return all.contains(key) ? all.at(key) : nullptr;
}

std::shared_ptr<Capture> capture_of(CUstream stream) { return find(captures().of_streams, stream); }

// Fails the call, and with it the capture, if there is one.
void refuse_in(const std::shared_ptr<Capture> &capture, int code = cudaErrorStreamCaptureUnsupported) {
    if (capture != nullptr) {
        if (capture->status == cudaStreamCaptureStatusActive) {
            capture->status = cudaStreamCaptureStatusInvalidated;
        }
        throw Failure{code};
    }
}

void refuse_in_any_capture_of_the_device() {
    for (const auto &[stream, capture] : captures().of_streams) {
        refuse_in(capture->device == current_device() ? capture : nullptr);
    }
}

void begin_capture(CUstream stream, cudaGraph_t graph, cudaStreamCaptureMode mode) {
    require(stream != nullptr, cudaErrorStreamCaptureUnsupported);
    require(capture_of(stream) == nullptr, cudaErrorIllegalState);
    captures().of_streams[stream] = std::make_shared<Capture>(
        ++captures().last_id, mode, std::this_thread::get_id(), current_device(), graph);
}

// Writes a result, if the caller gave it a place.
void put(auto *place, auto value) {
    if (place != nullptr) {
        *place = value;
    }
}

void launch(const CUgraph_st &graph, CUstream stream) {
    for (const Work &work : graph.work) {
        submit(stream, work);
    }
}

} // namespace

void submit(CUstream stream, const Work &work) {
    if (const auto capture = capture_of(stream)) {
        require(capture->status == cudaStreamCaptureStatusActive, cudaErrorStreamCaptureInvalidated);
        capture->graph->work.push_back(work);
        capture->ends[stream] = {new CUgraphNode_st{capture->ends[stream]}};
    } else {
        work(stream);
    }
}

// The rule is that of cudaThreadExchangeStreamCaptureMode in cuda_runtime_api.h.
void refuse_beside_a_capture() {
    CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_RELAXED;
    check(cuThreadExchangeStreamCaptureMode(&own));
    CUstreamCaptureMode restored = own;
    check(cuThreadExchangeStreamCaptureMode(&restored));
    for (const auto &[stream, capture] : captures().of_streams) {
        const bool forbids =
            capture->thread == std::this_thread::get_id()
                ? own != CU_STREAM_CAPTURE_MODE_RELAXED && capture->mode != cudaStreamCaptureModeRelaxed
                : own == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == cudaStreamCaptureModeGlobal;
        refuse_in(forbids ? capture : nullptr);
    }
}

bool &condition_of(cudaGraphConditionalHandle handle) { return captures().conditions[handle]; }

} // namespace stand_in

using namespace stand_in;

extern "C" {

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return driver_call([&] {
        check(DRIVERS_OWN(cuStreamIsCapturing)(stream, status));
        if (const auto capture = capture_of(stream)) {
            *status = static_cast<CUstreamCaptureStatus>(capture->status);
        }
    });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
    return driver_call([&] {
        refuse_in(capture_of(stream));
        check(DRIVERS_OWN(cuStreamGetId)(stream, id));
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return driver_call([&] {
        refuse_in(capture_of(stream));
        refuse_beside_a_capture();
        check(DRIVERS_OWN(cuStreamSynchronize)(stream));
    });
}

CUresult cuCtxSynchronize() {
    return driver_call([&] {
        refuse_in_any_capture_of_the_device();
        check(DRIVERS_OWN(cuCtxSynchronize)());
    });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    return driver_call([&] {
        refuse_in_any_capture_of_the_device();
        check(DRIVERS_OWN(cuCtxRecordEvent)(context, event));
        captures().of_events.erase(event);
    });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return driver_call([&] {
        if (const auto capture = capture_of(stream)) {
            captures().of_events[event] = capture;
            capture->ends[event] = capture->ends[stream];
        } else {
            check(DRIVERS_OWN(cuEventRecord)(event, stream));
            captures().of_events.erase(event);
        }
    });
}

// A stream that waits for a captured event joins its capture.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return driver_call([&] {
        if (const auto capture = find(captures().of_events, event)) {
            require(capture->status != cudaStreamCaptureStatusNone, cudaErrorInvalidValue);
            captures().of_streams.emplace(stream, capture);
            std::ranges::copy(capture->ends[event], std::back_inserter(capture->ends[stream]));
        } else {
            refuse_in(capture_of(stream), cudaErrorStreamCaptureIsolation);
            check(DRIVERS_OWN(cuStreamWaitEvent)(stream, event, flags));
        }
    });
}

CUresult cuEventQuery(CUevent event) {
    return driver_call([&] {
        refuse_in(find(captures().of_events, event), cudaErrorCapturedEvent);
        refuse_beside_a_capture();
        check(DRIVERS_OWN(cuEventQuery)(event));
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return driver_call([&] {
        refuse_in(find(captures().of_events, event), cudaErrorCapturedEvent);
        refuse_beside_a_capture();
        check(DRIVERS_OWN(cuEventSynchronize)(event));
    });
}

CUresult cuEventDestroy(CUevent event) {
    return driver_call([&] {
        captures().of_events.erase(event);
        check(DRIVERS_OWN(cuEventDestroy)(event));
    });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return runtime_query(
        [&] { check(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode *>(mode))); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return runtime_call([&] { begin_capture(stream, new CUgraph_st, mode); });
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph,
                                          const cudaGraphNode_t *, const cudaGraphEdgeData *, size_t,
                                          cudaStreamCaptureMode mode) {
    return runtime_call([&] { begin_capture(stream, graph, mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return runtime_call([&] {
        const auto capture = capture_of(stream);
        require(capture != nullptr, cudaErrorIllegalState);
        std::erase_if(captures().of_streams, [&](const auto &each) { return each.second == capture; });
        const bool is_whole = capture->status == cudaStreamCaptureStatusActive;
        capture->status = cudaStreamCaptureStatusNone;
        put(graph, is_whole ? capture->graph : nullptr);
        require(is_whole, cudaErrorStreamCaptureInvalidated);
    });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return runtime_call(
        [&] { check(cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus *>(status))); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **,
                                     size_t *dependency_count) {
    return runtime_call([&] {
        check(cudaStreamIsCapturing(stream, status));
        if (const auto capture = capture_of(stream)) {
            put(id, capture->id);
            put(graph, capture->graph);
            put(dependencies, capture->ends[stream].data());
            put(dependency_count, capture->ends[stream].size());
        }
    });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, cudaStreamCaptureStatus *status,
                                   unsigned long long *id, CUgraph *graph, void *, size_t *count) {
    return CUresult(cudaStreamGetCaptureInfo(stream, status, id, graph, nullptr, nullptr, count));
}

CUresult cuUserObjectCreate(CUuserObject *made, void *pointer, CUhostFn destroy, unsigned, unsigned) {
    return driver_call([&] { *made = new CUuserObject_st{{pointer, destroy}}; });
}

// Only with CU_GRAPH_USER_OBJECT_MOVE, of the one reference.
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject moved, unsigned count, unsigned flags) {
    return driver_call([&] {
        require(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, cudaErrorNotSupported);
        graph->objects.push_back(moved->object);
        delete moved;
    });
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t *,
                                                const cudaGraphEdgeData *, size_t, unsigned) {
    return runtime_call([&] { require(capture_of(stream) != nullptr, cudaErrorIllegalState); });
}

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle *handle, cudaGraph_t,
                                             unsigned value, unsigned) {
    return runtime_call([&] { condition_of(*handle = ++captures().last_id) = value != 0; });
}

// Only an `if` node. Its body is never freed, since each instance of the graph refers to it.
cudaError_t cudaGraphAddNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *,
                             const cudaGraphEdgeData *, size_t, cudaGraphNodeParams *parameters) {
    return runtime_call([&] {
        require(parameters->type == cudaGraphNodeTypeConditional &&
                    parameters->conditional.type == cudaGraphCondTypeIf,
                cudaErrorNotSupported);
        const cudaGraph_t body = new CUgraph_st;
        parameters->conditional.phGraph_out = new cudaGraph_t(body);
        *node = reinterpret_cast<cudaGraphNode_t>(body);
        graph->work.push_back([body, handle = parameters->conditional.handle](CUstream on) {
            if (condition_of(handle)) {
                launch(*body, on);
            }
        });
    });
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *nodes, cudaGraphEdgeData *,
                                         size_t *count) {
    return runtime_call([&] {
        *count = node->dependencies.size();
        std::copy_n(node->dependencies.begin(), nodes == nullptr ? 0 : *count, nodes);
    });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    return runtime_call([&] {
        require(nodes == nullptr, cudaErrorNotSupported);
        *count = graph->work.size();
    });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *instance, cudaGraph_t graph,
                                          unsigned long long) {
    return runtime_call([&] { *instance = new CUgraphExec_st{*graph}; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    return runtime_call([&] { launch(*instance, stream); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return runtime_call([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
    return runtime_call([&] {
        refuse_beside_a_capture();
        delete instance;
    });
}

} // extern "C"
