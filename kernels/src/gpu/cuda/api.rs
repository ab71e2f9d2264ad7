//! The functions of the NVIDIA driver, loaded at run time.
//!
//! cudarc's own wrappers return an enum, for which a code that a newer driver adds is undefined behaviour. These return
//! a number. The compiler checks their parameters against cudarc's.

use std::ffi::{c_char, c_void};

use cudarc::driver::sys::{self, *};

use crate::DeviceError;

pub(super) type Code = u32;
pub(super) const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
pub(super) const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
pub(super) const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;

pub(super) const TOO_OLD: &str = "the NVIDIA driver is too old; install version 535 or newer";

pub fn has_driver() -> bool {
    // SAFETY: this only tries to load the library.
    unsafe { sys::is_culib_present() }
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> Code,)*
            pub cuGetErrorString: unsafe extern "C" fn(Code, *mut *const c_char) -> Code,
        }

        $(const _: unsafe fn($($parameter),*) -> CUresult = sys::$name;)*

        impl Api {
            pub fn load() -> Result<Self, DeviceError> {
                if !has_driver() {
                    return Err(DeviceError("no NVIDIA driver is installed (libcuda.so.1 was not found)".into()));
                }
                // SAFETY: the library is there, and each field has the type of the function that it is named after.
                unsafe {
                    Ok(Self { $($name: symbol(stringify!($name))?,)* cuGetErrorString: symbol("cuGetErrorString")? })
                }
            }
        }
    };
}

/// # Safety
/// The driver must be installed, and `F` must be the function's type.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F, DeviceError> {
    // SAFETY: as the caller promises. The library stays loaded.
    let found = unsafe { sys::culib().get::<F>(name.as_bytes()) };
    found.map(|function| *function).map_err(|_| DeviceError(format!("{TOO_OLD} (it lacks {name})")))
}

functions! {
    cuInit(u32);
    cuDriverGetVersion(*mut i32);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut CUdevice, i32);
    cuDeviceGetName(*mut c_char, i32, CUdevice);
    cuDeviceGetAttribute(*mut i32, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxSetCurrent(CUcontext);

    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, u32);
    cuMemHostUnregister(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);

    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, u32);
    cuEventCreate(*mut CUevent, u32);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventQuery(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);

    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut i32, CUfunction_attribute, CUfunction);
    cuLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, *mut *mut c_void, *mut *mut c_void);

    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphLaunch(CUgraphExec, CUstream);
}
