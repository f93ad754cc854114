/* The part of libcuda that Triton needs to load and launch kernels. It checks each launch, and computes nothing. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "cuda.h"

int shared_limit = 101376, last_shared;
atomic_int launches;
/* The latest launch: its geometry, stream and attribute, and then as many bytes of each parameter as the test asks for. */
int parameter_bytes[16];
int64_t last_launch[24];

static _Thread_local int current, has_context;
static struct { int device, loaded; } modules[4096];
static atomic_int count;

int get_device(void) { return current; }
void set_device(int device) { current = device; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  intptr_t number = ++count;
  modules[number].device = current;
  modules[number].loaded = 1;
  *module = (CUmodule)number;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  modules[(intptr_t)module].loaded = 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (!modules[(intptr_t)function].loaded) return CUDA_ERROR_INVALID_HANDLE;
  if (modules[(intptr_t)function].device != current) return CUDA_ERROR_INVALID_CONTEXT;
  last_shared = config->sharedMemBytes;
  int64_t head[] = {
      config->gridDimX, config->gridDimY * config->gridDimZ, config->blockDimX, config->blockDimY * config->blockDimZ,
      config->sharedMemBytes, (intptr_t)config->hStream, config->numAttrs ? config->attrs->id : 0,
      config->numAttrs ? config->attrs->value.programmaticStreamSerializationAllowed : 0};
  memset(last_launch, 0, sizeof last_launch);
  memcpy(last_launch, head, sizeof head);
  for (int i = 0; parameter_bytes[i]; i++) memcpy(last_launch + 8 + i, parameters[i], parameter_bytes[i]);
  launches++;
  return CUDA_SUCCESS;
}

#define ANSWER(statement) { statement; return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text)
  ANSWER(*text = error == CUDA_ERROR_INVALID_HANDLE ? "the kernel was unloaded" : "the kernel is on another device")
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
  ANSWER(*function = (CUfunction)module)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device)
  ANSWER(*value = name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_limit : 1)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function)
  ANSWER(*value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer)
  ANSWER(*(CUdeviceptr *)value = pointer)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(*context = has_context ? (CUcontext)modules : 0)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) ANSWER(*status = CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(*device = current)
CUresult cuDeviceGet(CUdevice *device, int index) ANSWER(*device = index)
CUresult cuDriverGetVersion(int *version) ANSWER(*version = CUDA_VERSION)
CUresult cuCtxGetLimit(size_t *value, CUlimit name) ANSWER(*value = 0)
CUresult cuCtxSetLimit(CUlimit name, size_t value) ANSWER()
CUresult cuCtxSetCurrent(CUcontext context) ANSWER(has_context = context != 0)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) ANSWER(*context = (CUcontext)modules)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) ANSWER()
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) ANSWER()
