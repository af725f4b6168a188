//! Compiled kernels, their cache on disk, and the one descriptor that they share.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ash::vk;
use gpu_allocator::MemoryLocation;

use super::memory::Block;
use super::stream::{SLOTS, Stream};
use crate::backend::known_answer::Policy;
use crate::backend::shader::Program;
use crate::error::Result;

/// The room for one launch's arguments. It is a multiple of every device's alignment for them, and
/// they don't fit the 128 bytes of push constants that Vulkan guarantees.
pub(super) const SLOT_BYTES: usize = 768;

/// A cache folder that has more files than this starts again.
const MAX_CACHED_PIPELINES: usize = 2048;

/// A uniform buffer with a slot for each command's arguments, and the layout that binds one.
pub(super) struct Bindings {
    pub arguments: Block,
    pub set: vk::DescriptorSet,
    pub layout: vk::PipelineLayout,
    set_layout: vk::DescriptorSetLayout,
    pool: vk::DescriptorPool,
    stream: Arc<Stream>,
}

pub(in crate::backend::vulkan) struct Pipeline {
    pub(super) raw: vk::Pipeline,
    stream: Arc<Stream>,
}

impl Bindings {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let (device, failed) = (&stream.gpu.device, stream.gpu.failed("start"));
        let arguments = Block::new(stream, SLOTS * SLOT_BYTES, MemoryLocation::CpuToGpu)?;
        let (set, layout, set_layout, pool) = Default::default();
        let mut own = Self { arguments, set, layout, set_layout, pool, stream: Arc::clone(stream) };
        let ty = vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC;
        let binding =
            vk::DescriptorSetLayoutBinding::default().descriptor_type(ty).descriptor_count(1);
        let (bindings, sizes) = (
            [binding.stage_flags(vk::ShaderStageFlags::COMPUTE)],
            [vk::DescriptorPoolSize { ty, descriptor_count: 1 }],
        );
        let slot = [vk::DescriptorBufferInfo {
            buffer: own.arguments.raw,
            offset: 0,
            range: SLOT_BYTES as u64,
        }];
        // SAFETY: each object is made from those before it.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            own.set_layout = device.create_descriptor_set_layout(&info, None).map_err(failed)?;
            let set_layouts = [own.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts);
            own.layout = device.create_pipeline_layout(&info, None).map_err(failed)?;
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
            own.pool = device.create_descriptor_pool(&info, None).map_err(failed)?;
            let info = vk::DescriptorSetAllocateInfo::default()
                .descriptor_pool(own.pool)
                .set_layouts(&set_layouts);
            own.set = device.allocate_descriptor_sets(&info).map_err(failed)?[0];
            let write = vk::WriteDescriptorSet::default()
                .dst_set(own.set)
                .descriptor_type(ty)
                .buffer_info(&slot);
            device.update_descriptor_sets(&[write], &[]);
        }
        Ok(own)
    }

    /// Has the driver compile a module, or take its code from the cache.
    pub fn build(&self, program: &Program, words: &[u32]) -> Result<Pipeline> {
        let (gpu, action) = (&self.stream.gpu, format!("build {program}"));
        let (device, physical, failed) = (&gpu.device, &gpu.physical, gpu.failed(&action));
        let file = match &physical.policy {
            Policy::Test { cache: Some(folder) } => {
                Some(cache_file(folder, (physical.cache_id, &physical.description.model, words)))
            }
            Policy::Test { cache: None } | Policy::Trust => None,
        };
        let saved = file.as_deref().and_then(load);
        let mut subgroups = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(physical.description.subgroup_threads as u32);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .name(c"entry");
        if program.method.cooperative().is_some() {
            stage = stage
                .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
                .push_next(&mut subgroups);
        }
        // SAFETY: the module needs only features that are on, and the cache's data is what this driver
        // gave. Neither the module nor the cache is needed once the pipeline exists.
        unsafe {
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(words), None)
                .map_err(failed)?;
            let info = vk::PipelineCacheCreateInfo::default()
                .initial_data(saved.as_deref().unwrap_or_default());
            let cache = device.create_pipeline_cache(&info, None).ok();
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage.module(module))
                .layout(self.layout);
            let built = device.create_compute_pipelines(cache.unwrap_or_default(), &[info], None);
            if let (Some(file), Some(cache), None, Ok(_)) = (file, cache, saved, &built)
                && let Ok(Err(cause)) =
                    device.get_pipeline_cache_data(cache).map(|data| save(&file, &data))
            {
                tracing::debug!("can't keep a pipeline in {}: {cause}", file.display());
            }
            device.destroy_pipeline_cache(cache.unwrap_or_default(), None);
            device.destroy_shader_module(module, None);
            Ok(Pipeline {
                raw: built.map_err(|(_, code)| failed(code))?[0],
                stream: Arc::clone(&self.stream),
            })
        }
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn cache_file(folder: &Path, key: impl Hash) -> PathBuf {
    folder.join("vulkan").join(format!("{:016x}.pipeline", digest(key)))
}

/// A file ends with the digest of the rest, because drivers crash on damaged data.
fn load(file: &Path) -> Option<Vec<u8>> {
    let bytes = file.is_file().then(|| fs::read(file).ok())??;
    let (data, check) = bytes.split_last_chunk()?;
    (digest(data) == u64::from_le_bytes(*check)).then(|| data.into())
}

fn save(file: &Path, data: &[u8]) -> io::Result<()> {
    let folder = file.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    let mut kept = Vec::from_iter(fs::read_dir(folder)?.flatten().map(|entry| entry.path()));
    kept.retain(|other| other.extension() == file.extension());
    if kept.len() >= MAX_CACHED_PIPELINES {
        kept.iter().try_for_each(fs::remove_file)?;
    }
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(&[data, &digest(data).to_le_bytes()].concat())?;
    new.persist(file).map(drop).map_err(io::Error::from)
}

impl Drop for Bindings {
    fn drop(&mut self) {
        _ = self.stream.wait();
        let device = &self.stream.gpu.device;
        // SAFETY: no command is under way, and destroying a null handle does nothing.
        unsafe {
            device.destroy_descriptor_pool(self.pool, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        _ = self.stream.wait();
        // SAFETY: no command that uses it is under way.
        unsafe { self.stream.gpu.device.destroy_pipeline(self.raw, None) };
    }
}
