//! The runtime over Apple's framework. It is the only part that the tests can't run without a Mac.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, mpsc};

use block2::{DynBlock, RcBlock};
use half::f16;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyObject, ProtocolObject};
use objc2::{AnyThread, Message, available};
use objc2_core_ml::{
    MLCPUComputeDevice, MLComputePlan, MLComputeUnits, MLDictionaryFeatureProvider,
    MLFeatureProvider, MLGPUComputeDevice, MLModel, MLModelAsset, MLModelConfiguration,
    MLMultiArray, MLMultiArrayDataType, MLNeuralEngineComputeDevice,
};
use objc2_foundation::{NSArray, NSData, NSDictionary, NSError, NSNumber, NSProcessInfo, NSString};

use super::CoreMl;
use super::program::{FUNCTION, INPUTS, MULTIPLICATION, OUTPUT};
use super::runtime::{Input, Placement, Runtime, Sums, Units};
use crate::backend::Discovery;
use crate::error::{Error, Result, error};

struct Apple;

/// An object that goes from thread to thread, and is used by one at a time.
struct Sendable<T: Message>(Retained<T>);

// SAFETY: these are models and compute plans, which Core ML itself makes on another thread.
unsafe impl<T: Message> Send for Sendable<T> {}

pub(in crate::backend) fn discover() -> Discovery {
    if !available!(macos = 13.0) {
        return Err("Core ML needs macOS 13 to load a model from memory".into());
    }
    let (version, engine_cores) = autoreleasepool(|_| {
        (NSProcessInfo::processInfo().operatingSystemVersion(), engine_cores().unwrap_or(0))
    });
    let system = format!("macOS {}.{}", version.majorVersion, version.minorVersion);
    Ok(vec![Arc::new(CoreMl::new(Apple, system, engine_cores))])
}

fn engine_cores() -> Option<usize> {
    // SAFETY: both only read properties, which macOS 14 has.
    unsafe {
        let devices = available!(macos = 14.0).then(|| MLModel::availableComputeDevices())?;
        devices.iter().find_map(|device| {
            let device: &AnyObject = device.as_ref();
            Some(device.downcast_ref::<MLNeuralEngineComputeDevice>()?.totalCoreCount() as usize)
        })
    }
}

fn failure(cause: Retained<NSError>) -> Error {
    error!(DeviceFailure, "Core ML failed: {cause}")
}

/// Starts a load that ends in a completion handler on another thread, and waits for that.
fn loaded<T: Message + 'static>(
    start: impl FnOnce(&DynBlock<dyn Fn(*mut T, *mut NSError)>),
) -> Result<Sendable<T>> {
    let (sender, receiver) = mpsc::channel();
    let silence = || error!(DeviceFailure, "Core ML failed without a reason");
    start(&RcBlock::new(move |object: *mut T, cause: *mut NSError| {
        // SAFETY: each is null, or alive during this call.
        let (object, cause) = unsafe { (Retained::retain(object), Retained::retain(cause)) };
        let _ =
            sender.send(object.map(Sendable).ok_or_else(|| cause.map_or_else(silence, failure)));
    }));
    receiver.recv().map_err(|_| silence())?
}

fn asset_and_configuration(
    specification: &[u8],
    units: Units,
) -> Result<(Retained<MLModelAsset>, Retained<MLModelConfiguration>)> {
    // SAFETY: Core ML validates the specification.
    unsafe {
        let asset =
            MLModelAsset::modelAssetWithSpecificationData_error(&NSData::with_bytes(specification));
        let configuration = MLModelConfiguration::new();
        configuration.setComputeUnits(match units {
            Units::NeuralEngineOrCpu => MLComputeUnits::CPUAndNeuralEngine,
            Units::Any => MLComputeUnits::All,
        });
        Ok((asset.map_err(failure)?, configuration))
    }
}

fn placement(specification: &[u8], units: Units) -> Option<Placement> {
    if !available!(macos = 14.4) {
        return None;
    }
    let (asset, configuration) = asset_and_configuration(specification, units).ok()?;
    // SAFETY: any thread may call the handler, and the rest only reads properties.
    let device = unsafe {
        let start = |handler: &_| {
            MLComputePlan::loadModelAsset_configuration_completionHandler(
                &asset,
                &configuration,
                handler,
            );
        };
        let Sendable(plan) = loaded(start).inspect_err(|cause| tracing::debug!("{cause}")).ok()?;
        let functions = plan.modelStructure().program()?.functions();
        let operations =
            functions.objectForKey(&NSString::from_str(FUNCTION))?.block().operations();
        // An operation's name may start with that of its opset.
        let product = (operations.iter())
            .find(|operation| operation.operatorName().to_string().ends_with(MULTIPLICATION))?;
        plan.computeDeviceUsageForMLProgramOperation(&product)?.preferredComputeDevice()
    };
    let device: &AnyObject = device.as_ref();
    (device.downcast_ref::<MLNeuralEngineComputeDevice>().map(|_| Placement::NeuralEngine))
        .or_else(|| device.downcast_ref::<MLGPUComputeDevice>().map(|_| Placement::Gpu))
        .or_else(|| device.downcast_ref::<MLCPUComputeDevice>().map(|_| Placement::Cpu))
}

/// # Safety
/// The array must not be read after the input's values are gone, nor be written to.
unsafe fn array_over(Input { values, shape }: &Input<'_>) -> Result<Retained<MLMultiArray>> {
    let numbers = |axes: [usize; 3]| NSArray::from_retained_slice(&axes.map(NSNumber::new_usize));
    // SAFETY: the values fill the shape, and without a deallocator they stay the caller's.
    unsafe {
        MLMultiArray::initWithDataPointer_shape_dataType_strides_deallocator_error(
            MLMultiArray::alloc(),
            NonNull::from(*values).cast(),
            &numbers(*shape),
            MLMultiArrayDataType::Float16,
            &numbers([shape[1] * shape[2], shape[2], 1]),
            None,
        )
    }
    .map_err(failure)
}

/// Lends the array to `finish`, or returns `None` if it is not an f16 array with three axes.
fn lend(array: &MLMultiArray, finish: &dyn Fn(Sums<'_>) -> Result<()>) -> Option<Result<()>> {
    let axes = |numbers: Retained<NSArray<NSNumber>>| {
        numbers.iter().map(|number| number.as_usize()).collect::<Vec<_>>().try_into().ok()
    };
    let outcome = Cell::new(None);
    // SAFETY: the handler runs within this call, and is given that many bytes of the array's type.
    unsafe {
        if array.dataType() != MLMultiArrayDataType::Float16 {
            return None;
        }
        array.getBytesWithHandler(&RcBlock::new(|start: NonNull<c_void>, bytes: isize| {
            let len = bytes as usize / size_of::<f16>();
            let values = std::slice::from_raw_parts(start.cast().as_ptr(), len);
            let form = axes(array.shape()).zip(axes(array.strides()));
            outcome.set(form.map(|(shape, strides)| finish(Sums { values, shape, strides })));
        }));
    }
    outcome.into_inner()
}

impl Runtime for Apple {
    type Model = Sendable<MLModel>;

    fn load(&self, specification: &[u8], units: Units) -> Result<Self::Model> {
        autoreleasepool(|_| {
            let (asset, configuration) = asset_and_configuration(specification, units)?;
            // SAFETY: any thread may call the handler.
            loaded(|handler| unsafe {
                MLModel::loadModelAsset_configuration_completionHandler(
                    &asset,
                    &configuration,
                    handler,
                );
            })
        })
    }

    fn placement(&self, specification: &[u8], units: Units) -> Placement {
        autoreleasepool(|_| placement(specification, units)).unwrap_or(Placement::Unknown)
    }

    fn predict(
        &self,
        Sendable(model): &mut Self::Model,
        inputs: [Input<'_>; 2],
        finish: &dyn Fn(Sums<'_>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: a model reads its inputs only during a prediction, and we have it to ourselves.
        autoreleasepool(|_| unsafe {
            let names = INPUTS.map(NSString::from_str);
            let arrays = [array_over(&inputs[0])?, array_over(&inputs[1])?];
            let arrays: [&AnyObject; 2] = [&arrays[0], &arrays[1]];
            let features = MLDictionaryFeatureProvider::initWithDictionary_error(
                MLDictionaryFeatureProvider::alloc(),
                &NSDictionary::from_slices(&[&*names[0], &*names[1]], &arrays),
            )
            .map_err(failure)?;
            let results = model
                .predictionFromFeatures_error(ProtocolObject::from_ref(&*features))
                .map_err(failure)?;
            (results.featureValueForName(&NSString::from_str(OUTPUT)))
                .and_then(|value| lend(&*value.multiArrayValue()?, finish))
                .unwrap_or_else(|| Err(error!(DeviceFailure, "Core ML returned no f16 matrices")))
        })
    }
}
