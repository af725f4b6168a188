//! The driver's functions and constants that gemmux uses, under the names of `cuda.h`.
//!
//! A crate of bindings would tie every program that uses gemmux to one CUDA version and one way of
//! linking, and would take a newer driver's error codes for invalid enums.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use once_cell::race::OnceBox;

pub type Status = u32;
pub type Device = i32;
pub type Context = *mut c_void;
pub type Library = *mut c_void;
pub type Module = *mut c_void;
pub type Function = *mut c_void;
pub type Stream = *mut c_void;
pub type Event = *mut c_void;
pub type Graph = *mut c_void;
pub type MemoryPool = *mut c_void;
pub type UserObject = *mut c_void;

pub const SUCCESS: Status = 0;
pub const ERROR_OUT_OF_MEMORY: Status = 2;
const ERROR_NOT_FOUND: Status = 500;

pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
pub const GRAPH_USER_OBJECT_MOVE: u32 = 1;
pub const JIT_ERROR_LOG_BUFFER: u32 = 5;
pub const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
pub const LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
pub const MEM_ALLOCATION_TYPE_PINNED: u32 = 1;
pub const MEM_LOCATION_TYPE_DEVICE: u32 = 1;
pub const MEMPOOL_ATTR_RELEASE_THRESHOLD: u32 = 4;
pub const MODULE_LAZY_LOADING: u32 = 2;
pub const STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
pub const STREAM_CAPTURE_STATUS_NONE: u32 = 0;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const STREAM_PER_THREAD: usize = 2;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;

#[repr(u32)]
pub enum DeviceAttribute {
    MaxSharedMemoryPerBlock = 8,
    ClockRate = 13,
    MultiprocessorCount = 16,
    Integrated = 18,
    MemoryClockRate = 36,
    GlobalMemoryBusWidth = 37,
    L2CacheSize = 38,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MaxSharedMemoryPerBlockOptIn = 97,
}

#[repr(u32)]
pub enum TensorMapDataType {
    Uint16 = 1,
    Uint32 = 2,
    Uint64 = 4,
    Tfloat32 = 11,
}

#[repr(u32)]
pub enum TensorMapSwizzle {
    None = 0,
    Bytes32 = 1,
    Bytes64 = 2,
    Bytes128 = 3,
}

#[repr(u32)]
pub enum TensorMapL2Promotion {
    None = 0,
    Bytes128 = 2,
    Bytes256 = 3,
}

pub const TENSOR_MAP_INTERLEAVE_NONE: u32 = 0;
pub const TENSOR_MAP_FLOAT_OOB_FILL_NONE: u32 = 0;

#[derive(Default)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: u32,
    pub padding: u32,
    /// A union of 64 bytes.
    pub value: [u32; 16],
}

#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Stream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

#[repr(C)]
pub struct MemPoolProps {
    pub allocation_type: u32,
    pub handle_types: u32,
    pub location_type: u32,
    pub location_id: i32,
    /// The later fields, whose defaults are all 0.
    pub rest: [u64; 9],
}

static DRIVER: OnceBox<(libloading::Library, Functions)> = OnceBox::new();

/// Loads the driver. Until then, or if the driver is too old to have it, a function returns
/// `ERROR_NOT_FOUND`.
pub fn load_driver() -> Result<(), libloading::Error> {
    // SAFETY: loading the driver runs only its own initialisers, and it is never unloaded.
    unsafe {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let library = libloading::Library::new(name)?;
        let functions = Functions::find(&library);
        _ = DRIVER.set(Box::new((library, functions)));
    }
    Ok(())
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        struct Functions {
            $($name: Option<unsafe extern "system" fn($($type),*) -> Status>,)+
        }

        impl Functions {
            unsafe fn find(library: &libloading::Library) -> Self {
                // SAFETY: each name has this signature in every driver.
                unsafe { Self { $($name: library.get(stringify!($name)).ok().map(|it| *it),)+ } }
            }
        }

        $(
            #[allow(clippy::too_many_arguments)]
            pub unsafe fn $name($($argument: $type),*) -> Status {
                let function = DRIVER.get().and_then(|(_, functions)| functions.$name);
                // SAFETY: the function's contract is the caller's.
                function.map_or(ERROR_NOT_FOUND, |function| unsafe { function($($argument),*) })
            }
        )+
    };
}

functions! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuGetErrorString(status: Status, text: *mut *const c_char);

    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut Device, ordinal: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: DeviceAttribute, device: Device);
    cuDeviceGetName(name: *mut c_char, len: i32, device: Device);
    cuDeviceGetPCIBusId(id: *mut c_char, len: i32, device: Device);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: Device);

    cuDevicePrimaryCtxGetState(device: Device, flags: *mut u32, is_active: *mut i32);
    cuDevicePrimaryCtxRetain(context: *mut Context, device: Device);
    cuCtxPushCurrent_v2(context: Context);
    cuCtxPopCurrent_v2(context: *mut Context);
    cuCtxSynchronize();
    cuCtxGetId(context: Context, id: *mut u64);
    cuCtxGetCurrent(context: *mut Context);
    cuCtxGetDevice(device: *mut Device);

    cuLibraryLoadData(
        library: *mut Library, image: *const c_void, jit_options: *mut u32,
        jit_values: *mut *mut c_void, jit_count: u32, options: *mut u32, values: *mut *mut c_void,
        count: u32
    );
    cuLibraryGetModule(module: *mut Module, library: Library);
    cuLibraryUnload(library: Library);

    cuModuleGetLoadingMode(mode: *mut u32);
    cuModuleLoadDataEx(
        module: *mut Module, image: *const c_void, count: u32, options: *mut u32,
        values: *mut *mut c_void
    );
    cuModuleGetFunction(function: *mut Function, module: Module, name: *const c_char);
    cuModuleUnload(module: Module);
    cuFuncSetAttribute(function: Function, attribute: u32, value: i32);

    cuStreamCreate(stream: *mut Stream, flags: u32);
    cuStreamDestroy_v2(stream: Stream);
    cuStreamGetId(stream: Stream, id: *mut u64);
    cuStreamGetCtx(stream: Stream, context: *mut Context);
    cuStreamGetCaptureInfo_v2(
        stream: Stream, status: *mut u32, id: *mut u64, graph: *mut Graph,
        dependencies: *mut *const c_void, dependency_count: *mut usize
    );
    cuStreamWaitEvent(stream: Stream, event: Event, flags: u32);
    cuStreamSynchronize(stream: Stream);
    cuThreadExchangeStreamCaptureMode(mode: *mut u32);

    cuEventCreate(event: *mut Event, flags: u32);
    cuEventRecord(event: Event, stream: Stream);
    cuEventQuery(event: Event);
    cuEventSynchronize(event: Event);

    cuUserObjectCreate(
        object: *mut UserObject, data: *mut c_void, destroy: unsafe extern "system" fn(*mut c_void),
        references: u32, flags: u32
    );
    cuUserObjectRelease(object: UserObject, references: u32);
    cuGraphRetainUserObject(graph: Graph, object: UserObject, references: u32, flags: u32);

    cuMemPoolCreate(pool: *mut MemoryPool, properties: *const MemPoolProps);
    cuMemPoolSetAttribute(pool: MemoryPool, attribute: u32, value: *mut c_void);
    cuMemPoolTrimTo(pool: MemoryPool, bytes: usize);
    cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: MemoryPool, stream: Stream);
    cuMemFreeAsync(address: u64, stream: Stream);

    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: u32);
    cuMemFreeHost(host: *mut c_void);
    cuMemcpyHtoDAsync_v2(target: u64, source: *const c_void, bytes: usize, stream: Stream);
    cuMemcpyDtoHAsync_v2(target: *mut c_void, source: u64, bytes: usize, stream: Stream);
    cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Stream);

    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Function, parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );
    cuTensorMapEncodeTiled(
        map: *mut TensorMap, data_type: TensorMapDataType, rank: u32, address: *mut c_void,
        lengths: *const u64, strides: *const u64, box_size: *const u32, element_strides: *const u32,
        interleave: u32, swizzle: TensorMapSwizzle, promotion: TensorMapL2Promotion, fill: u32
    );
}
