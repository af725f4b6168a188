//! ggml's back ends for the CPU and Vulkan, which llama.cpp multiplies with.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
use gemmux::WeightFormat;

use super::library::Library;

type Handle = *mut c_void;

const F32: c_int = 0;
const F16: c_int = 1;

/// A context has room for this many tensors' descriptions and a graph.
const CONTEXT_BYTES: usize = 16 << 20;

#[repr(C)]
struct InitParams {
    mem_size: usize,
    mem_buffer: Handle,
    no_alloc: bool,
}

macro_rules! functions {
    ($($name:ident: fn($($parameter:ty),*) $(-> $result:ty)?;)+) => {
        /// The functions of ggml that a product needs.
        pub struct Ggml {
            $($name: unsafe extern "C" fn($($parameter),*) $(-> $result)?),+
        }

        impl Ggml {
            pub fn open() -> Result<Self> {
                let library = Library::open(&["libggml-cpu.so", "libggml-cpu.dylib"])?;
                // SAFETY: the types are those of ggml's headers.
                Ok(Self { $($name: unsafe { library.function(concat!("ggml_", stringify!($name)))? }),+ })
            }
        }
    };
}

functions! {
    init: fn(InitParams) -> Handle;
    free: fn(Handle);
    log_set: fn(extern "C" fn(c_int, *const c_char, Handle), Handle);
    row_size: fn(c_int, i64) -> usize;
    quantize_chunk: fn(c_int, *const f32, *mut u8, i64, i64, i64, *const f32) -> usize;
    new_tensor_2d: fn(Handle, c_int, i64, i64) -> Handle;
    mul_mat: fn(Handle, Handle, Handle) -> Handle;
    new_graph: fn(Handle) -> Handle;
    build_forward_expand: fn(Handle, Handle);
    cpu_has_avx2: fn() -> c_int;
    cpu_has_neon: fn() -> c_int;
    backend_cpu_init: fn() -> Handle;
    backend_cpu_reg: fn() -> Handle;
    backend_cpu_set_n_threads: fn(Handle, c_int);
    backend_cpu_buffer_type: fn() -> Handle;
    backend_free: fn(Handle);
    backend_get_device: fn(Handle) -> Handle;
    backend_reg_get_proc_address: fn(Handle, *const c_char) -> Option<unsafe extern "C" fn(Handle) -> *const Handle>;
    backend_alloc_ctx_tensors_from_buft: fn(Handle, Handle) -> Handle;
    backend_buffer_free: fn(Handle);
    backend_supports_op: fn(Handle, Handle) -> bool;
    backend_tensor_set: fn(Handle, *const u8, usize, usize);
    backend_tensor_get: fn(Handle, *mut u8, usize, usize);
    backend_graph_compute: fn(Handle, Handle) -> c_int;
    backend_graph_compute_async: fn(Handle, Handle) -> c_int;
}

extern "C" fn ignore(_: c_int, _: *const c_char, _: Handle) {}

/// One graph that multiplies the same activations by each of several copies of the weights.
pub struct Graph<'a> {
    ggml: &'a Ggml,
    backend: Handle,
    contexts: [Handle; 2],
    buffers: [Handle; 2],
    graph: Handle,
    result: (Handle, usize),
}

impl Ggml {
    /// Whether this build uses the CPU's vector instructions. Some distributions' builds don't.
    pub fn is_vectorised(&self) -> bool {
        // SAFETY: they take no arguments.
        unsafe { (self.cpu_has_avx2)() + (self.cpu_has_neon)() > 0 }
    }

    /// The blocks of rows of `k` values, from ggml's own quantiser.
    pub fn quantise(&self, format: WeightFormat, values: &[f32], k: usize) -> Result<Vec<u8>> {
        let (id, rows) = (type_id(format, k)?, values.len() / k);
        // SAFETY: the rows are whole blocks, and the target has room for them.
        unsafe {
            let mut blocks = vec![0; rows * (self.row_size)(id, k as i64)];
            (self.quantize_chunk)(
                id,
                values.as_ptr(),
                blocks.as_mut_ptr(),
                0,
                rows as i64,
                k as i64,
                ptr::null(),
            );
            Ok(blocks)
        }
    }

    /// A graph for each way in which ggml can hold the weights: as they are, and repacked.
    pub fn graphs(
        &self,
        (format, blocks): (WeightFormat, &[u8]),
        (x, sizes): (&[f32], [usize; 3]),
        (copies, threads): (usize, usize),
    ) -> Result<Vec<Graph<'_>>> {
        let (id, mut graphs) = (type_id(format, sizes[2])?, Vec::new());
        // SAFETY: every handle comes from ggml and outlives its uses, and the sizes are the tensors'.
        unsafe {
            (self.log_set)(ignore, ptr::null_mut());
            let plain = (self.backend_cpu_buffer_type)();
            let (probe, name) = ((self.backend_cpu_init)(), c"ggml_backend_dev_get_extra_bufts");
            let mut buffer_types = vec![plain];
            if let Some(list) =
                (self.backend_reg_get_proc_address)((self.backend_cpu_reg)(), name.as_ptr())
            {
                let list = list((self.backend_get_device)(probe));
                buffer_types
                    .extend((0..).map(|index| *list.add(index)).take_while(|it| !it.is_null()));
            }
            (self.backend_free)(probe);
            for buffer_type in buffer_types {
                let backend = (self.backend_cpu_init)();
                (self.backend_cpu_set_n_threads)(backend, threads as c_int);
                graphs.extend(self.graph(
                    (backend, [buffer_type, plain]),
                    (id, blocks),
                    (x, sizes),
                    copies,
                )?);
            }
        }
        Ok(graphs)
    }

    /// The graph on the first Vulkan GPU. Without a format, the weights are f16.
    pub fn vulkan_graph(
        &self,
        (format, bytes): (Option<WeightFormat>, &[u8]),
        (x, sizes): (&[f32], [usize; 3]),
        copies: usize,
    ) -> Result<Graph<'_>> {
        type OfDevice = unsafe extern "C" fn(usize) -> Handle;
        let id = format.map_or(Ok(F16), |format| type_id(format, sizes[2]))?;
        let library = Library::open(&["libggml-vulkan.so"])?;
        // SAFETY: the types are those of ggml's headers, and the handles are its own.
        unsafe {
            let start: OfDevice = library.function("ggml_backend_vk_init")?;
            let buffer_type: OfDevice = library.function("ggml_backend_vk_buffer_type")?;
            let count: unsafe extern "C" fn() -> c_int =
                library.function("ggml_backend_vk_get_device_count")?;
            (self.log_set)(ignore, ptr::null_mut());
            ensure!(count() > 0, "ggml has no Vulkan GPU");
            let graph =
                self.graph((start(0), [buffer_type(0); 2]), (id, bytes), (x, sizes), copies)?;
            graph.context("ggml has no kernel for this product")
        }
    }

    /// It is `None` if the back end can't multiply weights in that type of buffer.
    ///
    /// # Safety
    /// The graph takes over the back end. The two types of buffer, for the weights and for the rest, must
    /// be the back end's, and `weights` must be n rows of k values of that type.
    unsafe fn graph(
        &self,
        (backend, buffer_types): (Handle, [Handle; 2]),
        (id, bytes): (c_int, &[u8]),
        (x, [m, n, k]): (&[f32], [usize; 3]),
        copies: usize,
    ) -> Result<Option<Graph<'_>>> {
        let params =
            || InitParams { mem_size: CONTEXT_BYTES, mem_buffer: ptr::null_mut(), no_alloc: true };
        // SAFETY: every handle comes from ggml and outlives its uses, and the sizes are the tensors'.
        unsafe {
            let contexts = [(self.init)(params()), (self.init)(params())];
            let weights = Vec::from_iter(
                (0..copies).map(|_| (self.new_tensor_2d)(contexts[0], id, k as i64, n as i64)),
            );
            let input = (self.new_tensor_2d)(contexts[1], F32, k as i64, m as i64);
            let results =
                Vec::from_iter(weights.iter().map(|&it| (self.mul_mat)(contexts[1], it, input)));
            let buffers = [0, 1].map(|it| {
                (self.backend_alloc_ctx_tensors_from_buft)(contexts[it], buffer_types[it])
            });
            let (graph, result) = ((self.new_graph)(contexts[1]), (results[0], m * n));
            let graph = Graph { ggml: self, backend, contexts, buffers, graph, result };
            ensure!(!buffers.contains(&ptr::null_mut()), "ggml is out of memory");
            if !(self.backend_supports_op)(backend, results[0]) {
                return Ok(None);
            }
            (self.backend_tensor_set)(input, x.as_ptr().cast(), 0, size_of_val(x));
            for (&weights, &result) in weights.iter().zip(&results) {
                (self.backend_tensor_set)(weights, bytes.as_ptr(), 0, bytes.len());
                (self.build_forward_expand)(graph.graph, result);
            }
            Ok(Some(graph))
        }
    }
}

fn type_id(format: WeightFormat, k: usize) -> Result<c_int> {
    let blocks = gemmux_quantised::Blocks::of(format).filter(|blocks| k.is_multiple_of(blocks.len));
    let blocks = blocks.ok_or_else(|| anyhow::anyhow!("ggml has no {format} with rows of {k}"))?;
    Ok(blocks.type_id as c_int)
}

impl Graph<'_> {
    pub fn run(&self) -> Result<()> {
        // SAFETY: the graph's tensors are allocated and filled.
        let status = unsafe { (self.ggml.backend_graph_compute)(self.backend, self.graph) };
        ensure!(status == 0, "ggml failed with status {status}");
        Ok(())
    }

    /// Queues the graph several times, and waits only after the last.
    pub fn run_times(&self, count: usize) -> Result<()> {
        for _ in 1..count {
            // SAFETY: the graph and its tensors belong to this back end, and outlive the wait below.
            unsafe { (self.ggml.backend_graph_compute_async)(self.backend, self.graph) };
        }
        self.run()
    }

    /// The product with the first copy.
    pub fn result(&self) -> Vec<f32> {
        let mut values = vec![0_f32; self.result.1];
        // SAFETY: the tensor has that many values.
        unsafe {
            (self.ggml.backend_tensor_get)(
                self.result.0,
                values.as_mut_ptr().cast(),
                0,
                size_of_val(&values[..]),
            )
        };
        values
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: the graph owns them, and ggml takes a null buffer.
        unsafe {
            (self.ggml.backend_free)(self.backend);
            self.buffers.iter().for_each(|&buffer| (self.ggml.backend_buffer_free)(buffer));
            self.contexts.iter().for_each(|&context| (self.ggml.free)(context));
        }
    }
}
