// An OpenCL layer that presents Intel's CPU runtime as an Xe-LP GPU, so that OpenVINO's GPU plugin runs on it.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_ext.h>
#include <CL/cl_layer.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct _cl_icd_dispatch ours;
static const struct _cl_icd_dispatch *next;

static cl_int device_ids(cl_platform_id platform, cl_device_type type, cl_uint n, cl_device_id *out, cl_uint *count) {
    return next->clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, n, out, count);
}

static cl_int device_info(cl_device_id device, cl_device_info what, size_t n, void *out, size_t *size) {
    cl_int status = next->clGetDeviceInfo(device, what, n, out, size);
    if (status || !out) return status;
    if (what == CL_DEVICE_TYPE) *(cl_device_type *)out = CL_DEVICE_TYPE_GPU;
    if (what == CL_DEVICE_MAX_WORK_GROUP_SIZE) *(size_t *)out = 512;
    // The plugin rejects a generation that it does not know. With no matrix unit it uses OpenCL kernels alone.
    if (what == CL_DEVICE_IP_VERSION_INTEL) *(cl_uint *)out = 12u << 22;
    if (what == CL_DEVICE_FEATURE_CAPABILITIES_INTEL) *(cl_ulong *)out = 0;
    return status;
}

// The RMS kernel squares with native_powr, which is NaN here for a negative base.
// Optimising one attention kernel takes over a minute; without it, seconds.
static cl_int build(cl_program program, cl_uint n, const cl_device_id *devices, const char *options,
                    void (*done)(cl_program, void *), void *data) {
    const char *parent = getenv("STANDIN_CRASH_CHILDREN_OF");  // For the test of a driver that crashes.
    if (parent && atoi(parent) == getppid()) raise(SIGSEGV);
    char all[4096];
    snprintf(all, sizeof all, "%s -Dnative_powr=pow -cl-opt-disable", options ? options : "");
    return next->clBuildProgram(program, n, devices, all, done, data);
}

// The plugin asks a kernel for its program after releasing that, which this runtime refuses.
static cl_int create_kernels(cl_program program, cl_uint n, cl_kernel *out, cl_uint *count) {
    next->clRetainProgram(program);
    return next->clCreateKernelsInProgram(program, n, out, count);
}

cl_int clGetLayerInfo(cl_layer_info what, size_t n, void *out, size_t *size) {
    if (what != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
    if (out) *(cl_layer_api_version *)out = CL_LAYER_API_VERSION_100;
    if (size) *size = sizeof(cl_layer_api_version);
    return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint n, const struct _cl_icd_dispatch *target, cl_uint *entries, const struct _cl_icd_dispatch **table) {
    next = target;
    ours.clGetDeviceIDs = device_ids;
    ours.clGetDeviceInfo = device_info;
    ours.clBuildProgram = build;
    ours.clCreateKernelsInProgram = create_kernels;
    *table = &ours;
    *entries = sizeof ours / sizeof(void *);
    return CL_SUCCESS;
}
