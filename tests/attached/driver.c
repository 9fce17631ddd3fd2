// Stands in for libcuda.so.1, with one stream that is busy for as long as `busy` is set.
_Atomic int busy, events_asked;

int cuStreamQuery(void) { return busy ? 600 : 0; }
int cuEventQuery(void) { return ++events_asked, cuStreamQuery(); }

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuCtxGetStreamPriorityRange)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuMemAlloc_v2)
SUCCEEDS(cuMemFreeHost)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemHostAlloc)
SUCCEEDS(cuStreamCreateWithPriority)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
