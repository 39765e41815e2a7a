/* Preloaded as libcuda.so.1. It answers the two questions that autograd asks from C++, where Python cannot. */

int simulated_gpus = 0; /* set from Python, once torch has chosen the device guard for a machine without any */

signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv"); /* c10::cuda::device_count() */

signed char device_count(void) { return simulated_gpus; }

int cuDevicePrimaryCtxGetState(int device, unsigned int *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}
