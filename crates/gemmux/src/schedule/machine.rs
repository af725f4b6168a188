//! The devices that `auto` chooses among, and what has been learnt about them.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use once_cell::race::OnceBox;

use super::rates::Rates;
use crate::backend::{Backend, DeviceKind, duplicates, registry};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Float;
use crate::host::float::in_default_mode;
use crate::host::fork::PerProcess;
use crate::host::setting;
use crate::problem::Problem;
use crate::sort::sort_few;
use crate::sync::lock;

type Devices = Vec<Arc<dyn Backend>>;

pub(crate) struct Machine {
    cpu: Result<Arc<dyn Backend>>,
    /// Lists all devices, which loads their drivers.
    list: Box<dyn Fn() -> Devices + Send + Sync>,
    pub(super) host_choices: HostChoices,
    state: PerProcess<State>,
    pub rates: Rates,
}

/// What the host program means to do with the GPUs itself.
#[derive(Clone, Copy)]
pub(super) struct HostChoices {
    /// Whether a framework is loaded that has yet to initialise CUDA.
    pub awaits_cuda: fn() -> bool,
    /// The ordinal of the calling thread's current CUDA device.
    pub current_cuda_device: fn() -> Option<usize>,
    /// The number that a launcher such as `torchrun` gave this process among those of its node.
    pub local_rank: Option<usize>,
}

impl HostChoices {
    pub const NONE: Self =
        Self { awaits_cuda: || false, current_cuda_device: || None, local_rank: None };

    fn of_this_process() -> Self {
        #[cfg(feature = "cuda")]
        let of_cuda = Self {
            awaits_cuda: crate::backend::cuda::is_yet_to_be_initialised,
            current_cuda_device: crate::backend::cuda::current_ordinal,
            local_rank: None,
        };
        #[cfg(not(feature = "cuda"))]
        let of_cuda = Self::NONE;
        Self { local_rank: setting("LOCAL_RANK").and_then(|text| text.parse().ok()), ..of_cuda }
    }
}

#[derive(Default)]
struct State {
    /// The GPUs are listed once, so that a product's bits never change in the life of a process.
    gpu_list: OnceLock<GpuList>,
    /// The names of the GPUs that have failed, which `auto` no longer uses.
    disabled: Mutex<Vec<String>>,
}

struct GpuList {
    /// Each GPU is listed once, the fastest first. Equal GPUs are in the order of their numbers.
    gpus: Devices,
    leaves_cuda_alone: bool,
}

impl Machine {
    #[inline]
    pub fn this() -> &'static Self {
        static THIS: OnceBox<Machine> = OnceBox::new();
        THIS.get_or_init(|| {
            let list = || registry::all().cloned().collect();
            let machine = Machine::new(registry::cpu().cloned(), list, crate::cache::folder());
            Box::new(Machine { host_choices: HostChoices::of_this_process(), ..machine })
        })
    }

    pub fn new(
        cpu: Result<Arc<dyn Backend>>,
        list: impl Fn() -> Devices + Send + Sync + 'static,
        cache: Option<PathBuf>,
    ) -> Self {
        let threads = cpu.as_ref().map_or(1, |cpu| cpu.info().compute_units);
        Self {
            cpu,
            list: Box::new(list),
            host_choices: HostChoices::NONE,
            state: PerProcess::new(),
            rates: Rates::new(threads, cache),
        }
    }

    #[inline]
    pub fn cpu(&self) -> Result<&Arc<dyn Backend>> {
        self.cpu.as_ref().map_err(Error::clone)
    }

    #[inline]
    pub(super) fn is_known_to_lack_gpus(&self) -> bool {
        self.state.get().gpu_list.get().is_some_and(|gpu_list| gpu_list.gpus.is_empty())
    }

    /// Whether `auto` has looked for GPUs, and found that a framework should initialise CUDA.
    pub(super) fn leaves_cuda_alone(&self) -> bool {
        self.state.get().gpu_list.get().is_some_and(|gpu_list| gpu_list.leaves_cuda_alone)
    }

    /// Every GPU that `auto` may have used so far, on any thread.
    pub fn used_gpus(&self) -> impl Iterator<Item = &Arc<dyn Backend>> {
        self.listed_gpus().iter().filter(|gpu| !self.has_disabled(&***gpu))
    }

    fn listed_gpus(&self) -> &[Arc<dyn Backend>] {
        &self.state.get().gpu_list.get_or_init(|| in_default_mode(|| self.list_gpus())).gpus
    }

    /// The GPUs that `auto` may use on this thread, the fastest first.
    pub fn gpus(&self, takes_integrated: bool) -> Vec<&Arc<dyn Backend>> {
        let chosen = self.chosen_gpu();
        let is_allowed =
            |gpu: &&Arc<dyn Backend>| chosen.as_ref().is_none_or(|name| *name == gpu.info().name);
        let mut gpus: Vec<_> = self.used_gpus().filter(is_allowed).collect();
        if let Some(best) = gpus.first().map(|gpu| gpu.info().kind) {
            gpus.retain(|gpu| takes_integrated || gpu.info().kind == best);
        }
        gpus
    }

    /// The name of the one GPU that the caller works on, if it has chosen one.
    fn chosen_gpu(&self) -> Option<String> {
        let gpus = self.listed_gpus();
        let strongest = gpus.first()?.info();
        if let Some(ordinal) = (self.host_choices.current_cuda_device)() {
            return Some(format!("cuda:{ordinal}"));
        }
        let rank = self.host_choices.local_rank?;
        let mut peers: Vec<_> = gpus.iter().map(|gpu| gpu.info()).collect();
        peers.retain(|gpu| (gpu.backend(), gpu.kind) == (strongest.backend(), strongest.kind));
        sort_few(&mut peers, |one, other| {
            (one.name.len(), &one.name) < (other.name.len(), &other.name)
        });
        // A launcher may show each rank its own GPU only, or start more ranks than there are GPUs.
        Some(peers[rank % peers.len()].name.clone())
    }

    /// Discrete GPUs rank before integrated ones, and then by the predicted time of a large product.
    fn list_gpus(&self) -> GpuList {
        // Listing OpenCL's devices loads every vendor's driver, and NVIDIA's initialises CUDA.
        if (self.host_choices.awaits_cuda)() {
            return GpuList { gpus: Vec::new(), leaves_cuda_alone: true };
        }
        let (all, square) = ((self.list)(), Problem::plain(Float::F32, [4096; 3]));
        let is_a_gpu = |device: &&Arc<dyn Backend>| {
            device.info().kind != DeviceKind::Cpu
                && duplicates::preferred_duplicate(&***device, &all).is_none()
        };
        let mut gpus: Devices = all.iter().filter(is_a_gpu).cloned().collect();
        gpus.sort_by_cached_key(|gpu| {
            let seconds = self.rates.best_candidate(&**gpu, &square).map(|best| best.seconds);
            registry::rank(gpu.info().kind, seconds)
        });
        GpuList { gpus, leaves_cuda_alone: false }
    }

    pub(super) fn has_disabled(&self, device: &dyn Backend) -> bool {
        lock(&self.state.get().disabled).contains(&device.info().name)
    }

    /// Logs that `auto` goes on without a device. A GPU that was short of memory is tried again
    /// next time, and one that failed is not.
    pub(super) fn note_failure(&self, device: &dyn Backend, cause: &Error) {
        let name = &device.info().name;
        if cause.kind() != ErrorKind::DeviceFailure {
            // A program under a BLAS layer may meet the same shortage in millions of calls.
            static HAS_WARNED: AtomicBool = AtomicBool::new(false);
            return match HAS_WARNED.swap(true, Relaxed) {
                false => {
                    tracing::warn!("finishing products without {name} while this lasts: {cause}")
                }
                true => tracing::info!("finishing this product without {name}: {cause}"),
            };
        }
        if !self.has_disabled(device) {
            tracing::warn!("auto no longer uses {name}: {cause}");
            lock(&self.state.get().disabled).push(name.clone());
        }
    }
}
