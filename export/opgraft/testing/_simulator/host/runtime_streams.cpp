// The runtime's functions for streams, events and graphs. A query waits, or a host that polls
// would never see its work finish.
#include "host/machine.h"

using namespace simulator;

namespace {

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

template <class Handle>
Graph& graph_of(Handle handle) {
  return *reinterpret_cast<Graph*>(handle);
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return serve_runtime(__func__, [&](Machine& m) {
    const bool blocking = !(flags & cudaStreamNonBlocking);
    *stream = static_cast<cudaStream_t>(m.streams.create(this_thread().device(), blocking));
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return serve_runtime(__func__, [&](Machine& m) { m.streams.destroy(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return serve_runtime(__func__, [&](Machine& m) { m.wait_for_stream(stream); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return serve_runtime(
      __func__, [&](Machine& m) { m.streams.queue_wait(m.stream(stream), event_of(event).point); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return serve_runtime(__func__, [&](Machine& m) {
    m.streams.queue(m.stream(stream), [=] { function(argument); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return serve_runtime(__func__,
                       [&](Machine&) { *event = reinterpret_cast<cudaEvent_t>(new Event); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return serve_runtime(__func__, [&](Machine&) { delete &event_of(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return serve_runtime(__func__, [&](Machine& m) { m.record_event(event_of(event), stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return serve_runtime(__func__, [&](Machine& m) { m.wait(event_of(event).point); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }

// This is the time that the simulator took, which says nothing about a GPU.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return serve_runtime(__func__, [&](Machine&) {
    for (const Event& event : {event_of(start), event_of(end)}) {
      if (!event.milliseconds || !*event.milliseconds) throw Refusal{cudaErrorNotReady};
    }
    *milliseconds = *event_of(end).milliseconds - *event_of(start).milliseconds;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return serve_runtime(__func__, [&](Machine&) { std::swap(*mode, this_thread().capture_mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return serve_runtime(__func__, [&](Machine& m) { m.streams.begin_capture(m.stream(stream)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return serve_runtime(__func__, [&](Machine& m) {
    *graph = reinterpret_cast<cudaGraph_t>(new Graph(m.streams.end_capture(m.stream(stream))));
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  return serve_runtime(__func__, [&](Machine& m) {
    if (edges) lacks("the edges of graphs");
    Graph* capture = m.stream(stream)->capture.get();
    // A graph is one chain here, so the next node depends on the last. No call takes its handle.
    thread_local cudaGraphNode_t last;
    bool started = capture && !capture->work.empty();
    if (started) last = reinterpret_cast<cudaGraphNode_t>(&capture->work.back());
    if (dependencies) *dependencies = started ? &last : nullptr;
    if (count) *count = started;
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (id) *id = reinterpret_cast<uintptr_t>(capture);
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return serve_runtime(__func__, [&](Machine&) {
    if (nodes) lacks("the nodes of graphs");
    *count = graph_of(graph).work.size();
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  return serve_runtime(__func__, [&](Machine&) {
    *runnable = reinterpret_cast<cudaGraphExec_t>(new Graph(graph_of(graph)));
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(runnable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return serve_runtime(__func__, [&](Machine& m) {
    for (const Work& work : graph_of(runnable).work) m.streams.queue(m.stream(stream), work);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return serve_runtime(__func__, [&](Machine&) { delete &graph_of(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  return serve_runtime(__func__, [&](Machine&) { delete &graph_of(runnable); });
}
