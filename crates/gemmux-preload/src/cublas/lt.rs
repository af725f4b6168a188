//! `cublasLtMatmul`: `D = epilogue(alpha * op(A) * op(B) + beta * C)`, described by opaque values.

use std::ffi::{c_int, c_void};

use gemmux::{Activation, Complex64, DType};
use gemmux_interpose::blas::Operation;
use gemmux_interpose::{Bias, Library, Lookup, Matrices, Product, export};

use super::types::{self, Types, dtype, scalar};
use super::{Getters, Peer, Request, SUCCESS, Status, Stream, serve};
use crate::outcome::{Refusal, require};

type Pointer = *const c_void;
type Getter = unsafe extern "C" fn(Pointer, c_int, *mut c_void, usize, &mut usize) -> Status;

/// The values of `cublasLtMatmulDescAttributes_t`.
mod matmul {
    pub const COMPUTE_TYPE: i32 = 0;
    pub const SCALE_TYPE: i32 = 1;
    pub const POINTER_MODE: i32 = 2;
    pub const TRANSA: i32 = 3;
    pub const TRANSB: i32 = 4;
    pub const TRANSC: i32 = 5;
    pub const FILL_MODE: i32 = 6;
    pub const EPILOGUE: i32 = 7;
    pub const BIAS_POINTER: i32 = 8;
    pub const BIAS_BATCH_STRIDE: i32 = 10;
    pub const SM_COUNT_TARGET: i32 = 15;
    /// The scales of A, B, C and D, the place for D's largest value, and D's computed scale.
    pub const SCALE_POINTERS: [i32; 6] = [17, 18, 19, 20, 21, 36];
    pub const BIAS_DATA_TYPE: i32 = 26;
    /// The counters with which cuBLAS 12 lets another kernel feed or follow a product.
    pub const COUNTER_POINTERS: [i32; 2] = [29, 30];
}

/// The values of `cublasLtMatrixLayoutAttribute_t`.
mod layout {
    pub const TYPE: i32 = 0;
    pub const ORDER: i32 = 1;
    pub const ROWS: i32 = 2;
    pub const COLS: i32 = 3;
    pub const LD: i32 = 4;
    pub const BATCH_COUNT: i32 = 5;
    pub const STRIDED_BATCH_OFFSET: i32 = 6;
    pub const BATCH_MODE: i32 = 8;
}

const ORDER_COL: i32 = 0;
const ORDER_ROW: i32 = 1;
const FILL_MODE_FULL: i32 = 2;

/// The bits of a `cublasLtEpilogue_t`.
const EPILOGUE_DEFAULT: u32 = 1;
const EPILOGUE_RELU: u32 = 2;
const EPILOGUE_BIAS: u32 = 4;
const EPILOGUE_GELU: u32 = 32;

struct LtGetters {
    matmul: Getter,
    layout: Getter,
    version: usize,
}

impl Getters for LtGetters {
    fn find(library: &Library) -> Option<Self> {
        // SAFETY: these are the signatures in `cublasLt.h`, and the version is only reported.
        unsafe {
            Some(Self {
                matmul: library.function("cublasLtMatmulDescGetAttribute")?,
                layout: library.function("cublasLtMatrixLayoutGetAttribute")?,
                version: library
                    .function::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?(
                ),
            })
        }
    }
}

/// A descriptor of the program's, with the function that reads it.
#[derive(Clone, Copy)]
struct Descriptor(Pointer, Getter);

impl Descriptor {
    /// # Safety
    /// The pointer must be null, or stay a descriptor that the function reads.
    unsafe fn new(pointer: Pointer, getter: Getter) -> Result<Self, Refusal> {
        require(!pointer.is_null(), Refusal::Illegal).map(|()| Self(pointer, getter))
    }

    /// `T` is the attribute's integer type. The library refuses one of another size.
    fn get<T: Default + Copy>(self, attribute: i32) -> Result<T, Refusal> {
        let mut value = T::default();
        // SAFETY: the descriptor is valid, and the call writes no more than the given size.
        let status =
            unsafe { self.1(self.0, attribute, (&raw mut value).cast(), size_of::<T>(), &mut 0) };
        require(status == SUCCESS, Refusal::Illegal).map(|()| value)
    }

    /// An attribute that the library is too old to have is not set.
    fn is_set<T: Default + Copy + PartialEq>(self, attribute: i32) -> bool {
        self.get::<T>(attribute).is_ok_and(|value| value != T::default())
    }

    /// The matrices that a layout describes, as the product uses them.
    fn matrices(self, origin: Pointer, operation: Operation) -> Result<Matrices, Refusal> {
        let size =
            |attribute| isize::try_from(self.get::<i64>(attribute)?).or(Err(Refusal::Illegal));
        let (rows, cols, leading) = (size(layout::ROWS)?, size(layout::COLS)?, size(layout::LD)?);
        let (count, stride) = (self.get::<i32>(layout::BATCH_COUNT)?, layout::STRIDED_BATCH_OFFSET);
        let is_row_major = match self.get(layout::ORDER)? {
            ORDER_COL => false,
            ORDER_ROW => true,
            _ => return Err(Refusal::Layout),
        };
        let has_room = leading >= if is_row_major { cols } else { rows };
        require(rows > 0 && cols > 0 && count > 0 && has_room, Refusal::Illegal)?;
        // Another mode makes the operand an array of pointers, even in a batch of one.
        require(!self.is_set::<u32>(layout::BATCH_MODE), Refusal::Layout)?;
        let shape = if operation.is_transposed { [cols, rows] } else { [rows, cols] };
        let stored =
            Operation { is_transposed: operation.is_transposed != is_row_major, ..operation };
        let first = Matrices::new(origin as usize, shape.map(isize::unsigned_abs), leading, stored);
        Ok(first.repeated(count as usize, if count > 1 { size(stride)? } else { 0 }))
    }
}

struct Arguments {
    operation: Pointer,
    scalars: [Pointer; 2],
    /// The address and the layout of A, B, C and D.
    operands: [(Pointer, Pointer); 4],
    stream: Stream,
}

impl Arguments {
    /// # Safety
    /// The arguments must be as cuBLASLt's documentation describes them.
    unsafe fn read(&self, getters: &LtGetters) -> Result<Request, Refusal> {
        // SAFETY: the caller's contract.
        let (operation, [a, b, c, d]) = unsafe {
            let layouts = self.operands.map(|(_, layout)| Descriptor::new(layout, getters.layout));
            (Descriptor::new(self.operation, getters.matmul)?, layouts)
        };
        let (a, b, c, d) = (a?, b?, c?, d?);
        let data_types = [a.get(layout::TYPE)?, b.get(layout::TYPE)?, d.get(layout::TYPE)?];
        let types = Types::new(data_types, operation.get(matmul::COMPUTE_TYPE)?)?;
        require(dtype(c.get(layout::TYPE)?)? == types.output, Refusal::Types)?;
        require(dtype(operation.get(matmul::SCALE_TYPE)?)? == types.scalar, Refusal::Types)?;
        require(operation.get::<i32>(matmul::POINTER_MODE)? == 0, Refusal::DeviceScalars)?;
        check_options(operation, getters.version)?;
        // SAFETY: the caller's contract, and the scalars are in host memory.
        let [alpha, beta] = self.scalars.map(|pointer| unsafe { scalar(pointer, types.scalar) });
        let (alpha, beta) = (alpha?, beta?);

        let origins = self.operands.map(|(origin, _)| origin);
        let a = a.matrices(origins[0], types::operation(operation.get(matmul::TRANSA)?)?)?;
        let b = b.matrices(origins[1], types::operation(operation.get(matmul::TRANSB)?)?)?;
        let c = c.matrices(origins[2], Operation::default())?;
        let d = d.matrices(origins[3], Operation::default())?;
        let ([count, m, n], k) = (d.shape, a.shape[2]);
        let shapes = [a.shape, b.shape, c.shape];
        require(shapes == [[count, m, k], [count, k, n], [count, m, n]], Refusal::Illegal)?;

        let plain = Product::plain(types.input, [alpha, beta], [a, b, d]);
        let mut product = with_epilogue(Product { output: types.output, ..plain }, operation)?;
        if product.reads_output() && c != d {
            // A separate C is added as a bias, which has no scalar of its own.
            let is_unscaled = beta == Complex64::ONE && product.bias.is_none();
            require(is_unscaled && c.origin != 0, Refusal::Epilogue)?;
            product.beta = Complex64::ZERO;
            product.bias = Some(Bias { dtype: types.output, values: c });
        }
        Ok(Request { product, asked: types.asked, stream: self.stream })
    }
}

/// Refuses every attribute that changes the result, or the use of the GPU, in a way that we don't.
fn check_options(operation: Descriptor, version: usize) -> Result<(), Refusal> {
    let counters = matmul::COUNTER_POINTERS.iter().filter(|_| version < 130_000);
    let mut pointers = matmul::SCALE_POINTERS.iter().chain(counters);
    let is_plain = operation.get::<i32>(matmul::TRANSC)? == 0
        && operation.get::<i32>(matmul::FILL_MODE)? == FILL_MODE_FULL
        && !operation.is_set::<i32>(matmul::SM_COUNT_TARGET)
        && !pointers.any(|&attribute| operation.is_set::<usize>(attribute));
    require(is_plain, Refusal::Option)
}

fn with_epilogue(mut product: Product, operation: Descriptor) -> Result<Product, Refusal> {
    let epilogue: u32 = operation.get(matmul::EPILOGUE)?;
    if epilogue == EPILOGUE_DEFAULT {
        return Ok(product);
    }
    product.activation = match epilogue & !EPILOGUE_BIAS {
        0 if epilogue != 0 => None,
        EPILOGUE_RELU => Some(Activation::Relu),
        // cuBLASLt's GELU is the approximation with tanh.
        EPILOGUE_GELU => Some(Activation::GeluTanh),
        _ => return Err(Refusal::Epilogue),
    };
    // cuBLASLt has epilogues only for a real, column-major D, whose rows the bias runs along.
    let is_column_major = product.c.strides[1] == 1 && product.c.strides[2] > 1;
    require(is_column_major && !product.output.is_complex(), Refusal::Epilogue)?;
    if epilogue & EPILOGUE_BIAS != 0 {
        let origin: usize = operation.get(matmul::BIAS_POINTER)?;
        require(origin != 0, Refusal::Illegal)?;
        let dtype: DType = match operation.get(matmul::BIAS_DATA_TYPE).unwrap_or(-1) {
            -1 => product.output,
            named => dtype(named)?,
        };
        require(dtype == product.output, Refusal::Types)?;
        let strides = [operation.get::<i64>(matmul::BIAS_BATCH_STRIDE)? as isize, 1, 0];
        let values = Matrices { origin, strides, ..product.c };
        product.bias = Some(Bias { dtype, values });
    }
    Ok(product)
}

export!("cublasLtMatmul", Lookup::Versioned, Peer<LtGetters> = Peer::learn, floats: 0, fn(
    handle: Pointer, operation: Pointer, alpha: Pointer, a: Pointer, a_layout: Pointer,
    b: Pointer, b_layout: Pointer, beta: Pointer, c: Pointer, c_layout: Pointer,
    d: Pointer, d_layout: Pointer, algorithm: Pointer, workspace: Pointer, workspace_bytes: usize,
    stream: Stream,
) -> Status, |peer| {
    let operands = [(a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout)];
    let arguments = Arguments { operation, scalars: [alpha, beta], operands, stream };
    // SAFETY: the program passes arguments as cuBLASLt's documentation describes them.
    unsafe {
        serve(peer, |getters| {
            require(!handle.is_null(), Refusal::Illegal)?;
            arguments.read(getters)
        })
    }
});
