// ONNX Runtime's CUDA provider makes these handles as it loads a model, before it uses any.
// Every other function of cuBLAS and cuDNN is one that the simulator lacks.

namespace {

int create(void** handle) {
  *handle = handle;
  return 0;
}

}  // namespace

extern "C" {

#ifdef SIMULATOR_CUDNN
long cudnnGetVersion() { return 99'900; }
int cudnnCreate(void** handle) { return create(handle); }
int cudnnCreateFilterDescriptor(void** handle) { return create(handle); }
int cudnnDestroyFilterDescriptor() { return 0; }
int cudnnSetStream() { return 0; }
int cudnnDestroy() { return 0; }
#else
int cublasCreate_v2(void** handle) { return create(handle); }
int cublasLtCreate(void** handle) { return create(handle); }
int cublasSetStream_v2() { return 0; }
int cublasDestroy_v2() { return 0; }
int cublasLtDestroy() { return 0; }
#endif

}  // extern "C"
