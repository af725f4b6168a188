//! What the planner knows of a device.

use super::Tile;

/// A device's limits, and the rates of the cost model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub core: Core,
    pub cores: usize,
    pub cycles_per_second: f64,
    /// The time of an f64 multiply-add, as a multiple of that of an f32 one.
    pub f64_cost: f64,
    /// The most threads in a one-dimensional workgroup.
    pub max_group_threads: usize,
    /// The most workgroups in one launch.
    pub max_groups: usize,
    /// The most shared memory of a workgroup.
    pub max_shared_bytes: usize,
    pub max_buffer_bytes: usize,
    /// Work that is predicted to take longer is cut into several launches.
    pub seconds_per_launch: f64,
    /// The rate of 16-bit cooperative matrices, as a multiple of that of f32 multiply-adds.
    pub matrix_speed: f64,
    /// The tiles that run on matrix units.
    pub matrix_tiles: &'static [Tile],
}

/// The part of a device that runs workgroups: an SM, a compute unit or an Xe core.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Core {
    /// Its f32 multiply-adds per cycle.
    pub lanes: usize,
    /// Its register file, in 32-bit words.
    pub registers: usize,
    /// The 32-bit words of accumulators that one thread can hold without spilling.
    pub thread_acc_words: usize,
    pub shared_bytes: usize,
    /// Its share of the memory's bandwidth.
    pub bytes_per_cycle: f64,
}
