//! The back end on emulated GPUs. The tests that take minutes are ignored: `.ci/apple.check` runs
//! them.

mod choice;
mod conformance;
mod known_answers;
mod libraries;
mod memory;
mod runtime;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Metal;
use super::description::{Description, Family};
use super::emulator::{Counts, Emulator, Traits};
use super::gpu::{Gpu, QueueLimits};
use crate::api::Device;
use crate::backend::Backend;
use crate::backend::known_answer::Policy;
use crate::check::Check;

/// A GPU to emulate.
#[derive(Clone)]
struct Model {
    description: Description,
    traits: Traits,
    limits: QueueLimits,
}

impl Model {
    fn new(description: Description, simd_width: usize) -> Self {
        let traits = Traits { simd_width, ..Traits::default() };
        Self { limits: QueueLimits::of(&description), description, traits }
    }

    fn apple() -> Self {
        Self::new(Description::example(), 32)
    }

    fn m5() -> Self {
        Self::apple().with(|model| {
            (model.description.family, model.description.system) = (Family::Apple(10), (26, 2));
        })
    }

    fn amd() -> Self {
        let description = Description {
            model: "Emulated AMD GPU".into(),
            family: Family::Mac2,
            architecture: "amdgpu_gfx906".into(),
            has_unified_memory: false,
            cores: None,
            ..Self::apple().description
        };
        Self::new(description, 64)
    }

    fn intel() -> Self {
        let description = Description {
            model: "Emulated Intel GPU".into(),
            family: Family::Mac1,
            architecture: String::new(),
            system: (11, 7),
            has_unified_memory: true,
            is_low_power: true,
            supports_metal3: false,
            max_threads: 256,
            ..Self::amd().description
        };
        Self::new(description, 8)
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn start(self) -> Fixture {
        let driver = Emulator::new(self.description.clone(), self.traits);
        let metal = Arc::new(Metal::new(
            Gpu::new(driver, self.description, self.limits),
            0,
            Policy::Test { cache: None },
        ));
        Fixture { device: Device::of(&(Arc::clone(&metal) as _)), metal }
    }
}

/// An emulated GPU, as the public API sees it and from within.
struct Fixture {
    device: Device,
    metal: Arc<Metal<Emulator>>,
}

impl Fixture {
    fn emulator(&self) -> &Emulator {
        &self.metal.stream.gpu.driver
    }

    /// How far a count rises during `work`.
    fn rise(&self, counter: fn(&Counts) -> &AtomicUsize, work: impl FnOnce()) -> usize {
        let counter = counter(&self.emulator().counts);
        let before = counter.load(Relaxed);
        work();
        counter.load(Relaxed) - before
    }

    fn check(&self) -> Check {
        Check::of(Arc::clone(&self.metal) as Arc<dyn Backend>).few_encodings()
    }
}
