/* Enough of CUDA's driver for Triton to load and launch a kernel. A launch goes to `on_launch`. */

int (*on_launch)(void *configuration, void **parameters);

int cuLaunchKernelEx(void *configuration, void *function, void **parameters, void **extra) {
  return on_launch(configuration, parameters);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { MOST_SHARED_BYTES = 97 };
  *value = attribute == MOST_SHARED_BYTES ? 232448 : 32;
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  enum { MOST_THREADS = 0 };
  *value = attribute == MOST_THREADS ? 1024 : 0;
  return 0;
}

#define GIVES_A_HANDLE(name) int name(long *handle) { *handle = 1; return 0; }
GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuModuleLoadData)
GIVES_A_HANDLE(cuModuleGetFunction)
