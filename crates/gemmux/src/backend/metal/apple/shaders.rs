//! Metal Performance Shaders: the matrix kernels, and MPSGraph.

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use block2::RcBlock;
use objc2::AnyThread;
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSArray, NSDictionary, NSError, NSNumber};
use objc2_metal::{MTLCommandBuffer, MTLDevice};
use objc2_metal_performance_shaders::{
    MPSCommandBuffer, MPSDataType, MPSMatrix, MPSMatrixDescriptor, MPSMatrixMultiplication,
    MPSMatrixVectorMultiplication, MPSVector, MPSVectorDescriptor,
};
use objc2_metal_performance_shaders_graph::{
    MPSGraph, MPSGraphCompilationDescriptor, MPSGraphDevice, MPSGraphExecutable,
    MPSGraphExecutableExecutionDescriptor, MPSGraphOptimization, MPSGraphShapedType,
    MPSGraphTensorData,
};

use super::encode::CommandBuffer;
use super::{Apple, Shared};
use crate::backend::metal::driver::{Driver, Position};
use crate::backend::metal::graph::GraphShape;
use crate::backend::metal::mps::MpsProduct;
use crate::backend::pitched::Pitched;
use crate::error::{Error, Result, bail, error};
use crate::format::Float;

fn data_type(dtype: Float) -> MPSDataType {
    match dtype {
        Float::F32 => MPSDataType::Float32,
        Float::F16 => MPSDataType::Float16,
        Float::Bf16 => MPSDataType::BFloat16,
        Float::F64 => unreachable!("Metal devices don't list f64 among their types"),
    }
}

/// # Safety
/// The product must have accepted the operands.
pub(super) unsafe fn encode_mps(
    commands: &CommandBuffer,
    product: &MpsProduct,
    operands: &[Position<Apple>; 3],
) {
    let &MpsProduct { dtype, matrices, batch, is_vector, alpha, beta } = product;
    let ([left, right, result], k) = (matrices, product.k());
    let device = commands.device();
    // SAFETY: the caller's contract covers every size, stride, type and offset below.
    unsafe {
        let matrix = |operand: usize| {
            let (Pitched { rows, cols, pitch, .. }, at) = (matrices[operand], &operands[operand]);
            let row_bytes = pitch * dtype.size();
            let descriptor =
                MPSMatrixDescriptor::matrixDescriptorWithRows_columns_matrices_rowBytes_matrixBytes_dataType(
                    rows, cols, batch, row_bytes, rows * row_bytes, data_type(dtype),
                );
            MPSMatrix::initWithBuffer_offset_descriptor(
                MPSMatrix::alloc(),
                &at.buffer,
                at.byte,
                &descriptor,
            )
        };
        let vector = |operand: usize| {
            let (len, at) = (matrices[operand].rows, &operands[operand]);
            let descriptor =
                MPSVectorDescriptor::vectorDescriptorWithLength_dataType(len, data_type(dtype));
            MPSVector::initWithBuffer_offset_descriptor(
                MPSVector::alloc(),
                &at.buffer,
                at.byte,
                &descriptor,
            )
        };
        if is_vector {
            let kernel =
                MPSMatrixVectorMultiplication::initWithDevice_transpose_rows_columns_alpha_beta(
                    MPSMatrixVectorMultiplication::alloc(),
                    &device,
                    left.is_transposed,
                    result.rows,
                    k,
                    alpha,
                    beta,
                );
            kernel.encodeToCommandBuffer_inputMatrix_inputVector_resultVector(
                commands,
                &matrix(0),
                &vector(1),
                &vector(2),
            );
        } else {
            let kernel = MPSMatrixMultiplication::initWithDevice_transposeLeft_transposeRight_resultRows_resultColumns_interiorColumns_alpha_beta(
                MPSMatrixMultiplication::alloc(), &device,
                left.is_transposed, right.is_transposed, result.rows, result.cols, k, alpha, beta,
            );
            kernel.encodeToCommandBuffer_leftMatrix_rightMatrix_resultMatrix(
                commands,
                &matrix(0),
                &matrix(1),
                &matrix(2),
            );
        }
    }
}

pub(super) struct Graph {
    executable: Shared<MPSGraphExecutable>,
    /// The graph is kept because it owns the executable's tensors.
    _graph: Shared<MPSGraph>,
    shape: GraphShape,
    /// The operand of each of the executable's arguments, whose order MPSGraph chooses.
    feed_order: [usize; 2],
}

fn numbers(axes: &[usize]) -> Retained<NSArray<NSNumber>> {
    NSArray::from_retained_slice(&Vec::from_iter(axes.iter().copied().map(NSNumber::new_usize)))
}

impl Graph {
    pub fn compile(device: &ProtocolObject<dyn MTLDevice>, shape: &GraphShape) -> Result<Self> {
        let (input, output) = (data_type(shape.input), data_type(shape.output));
        let shapes = shape.feeds.map(|feed| numbers(shape.axes(&feed.shape)));
        let last = shape.axes(&shape.result).len() - 1;
        // SAFETY: a `GraphShape` has shapes that multiply, in types that this system knows.
        let (graph, feeds, executable) = unsafe {
            let graph = MPSGraph::new();
            let feeds = (shapes.each_ref())
                .map(|shape| graph.placeholderWithShape_dataType_name(Some(shape), input, None));
            let [a, b] = [0, 1].map(|operand| {
                let mut tensor = feeds[operand].clone();
                if shape.feeds[operand].is_transposed {
                    tensor = graph.transposeTensor_dimension_withDimension_name(
                        &tensor,
                        last - 1,
                        last,
                        None,
                    );
                }
                if output != input {
                    tensor = graph.castTensor_toType_name(&tensor, output, None);
                }
                tensor
            });
            let product =
                graph.matrixMultiplicationWithPrimaryTensor_secondaryTensor_name(&a, &b, None);
            let types = shapes.each_ref().map(|shape| {
                MPSGraphShapedType::initWithShape_dataType(
                    MPSGraphShapedType::alloc(),
                    Some(shape),
                    input,
                )
            });
            // The next level may move the product to the Neural Engine, which sums in f16.
            let options = MPSGraphCompilationDescriptor::new();
            options.setOptimizationLevel(MPSGraphOptimization::Level0);
            // Otherwise compilation would go on after the lock on graphs is released.
            options.setWaitForCompilationCompletion(true);
            let executable = graph
                .compileWithDevice_feeds_targetTensors_targetOperations_compilationDescriptor(
                    Some(&MPSGraphDevice::deviceWithMTLDevice(device)),
                    &NSDictionary::from_retained_objects(&[&*feeds[0], &*feeds[1]], &types),
                    &NSArray::from_retained_slice(&[product]),
                    None,
                    Some(&options),
                );
            (graph, feeds, executable)
        };
        // SAFETY: it only reads a property.
        let arguments = unsafe { executable.feedTensors() }.unwrap_or_default();
        let operand_of = |argument| feeds.iter().position(|feed| *feed == argument);
        let feed_order = match arguments.iter().map(operand_of).collect::<Vec<_>>()[..] {
            [Some(first), Some(second)] if first != second => [first, second],
            _ => bail!(Unsupported, "MPSGraph doesn't say in which order it takes A and B"),
        };
        Ok(Self {
            executable: Shared(executable),
            _graph: Shared(graph),
            shape: *shape,
            feed_order,
        })
    }

    /// Encodes and commits. A graph may go on in further command buffers, so this returns the last,
    /// and the graph reports any failure of those between in `failure`.
    ///
    /// # Safety
    /// The buffers must hold A, B and the result, and no other thread may be using a graph.
    pub unsafe fn run(
        &self,
        commands: &CommandBuffer,
        buffers: &[Arc<<Apple as Driver>::Buffer>; 3],
        failure: &Arc<OnceLock<Error>>,
    ) -> Retained<CommandBuffer> {
        let GraphShape { feeds, result, input, output } = self.shape;
        let failure = Arc::clone(failure);
        let report =
            RcBlock::new(move |_: NonNull<NSArray<MPSGraphTensorData>>, cause: *mut NSError| {
                // SAFETY: the error is null, or alive during this call.
                if let Some(cause) = unsafe { cause.as_ref() } {
                    failure.get_or_init(|| error!(DeviceFailure, "MPSGraph failed: {cause}"));
                }
            });
        // SAFETY: the caller's contract. The descriptor copies the block, which any thread may call.
        unsafe {
            let data = |operand: usize, shape: [usize; 3], dtype| {
                MPSGraphTensorData::initWithMTLBuffer_shape_dataType(
                    MPSGraphTensorData::alloc(),
                    &buffers[operand],
                    &numbers(self.shape.axes(&shape)),
                    data_type(dtype),
                )
            };
            let inputs = self.feed_order.map(|operand| data(operand, feeds[operand].shape, input));
            let options = MPSGraphExecutableExecutionDescriptor::new();
            options.setCompletionHandler(RcBlock::as_ptr(&report));
            let commands = MPSCommandBuffer::commandBufferWithCommandBuffer(commands);
            self.executable.encodeToCommandBuffer_inputsArray_resultsArray_executionDescriptor(
                &commands,
                &NSArray::from_retained_slice(&inputs),
                Some(&NSArray::from_retained_slice(&[data(2, result, output)])),
                Some(&options),
            );
            let last = commands.rootCommandBuffer();
            last.commit();
            last
        }
    }
}
