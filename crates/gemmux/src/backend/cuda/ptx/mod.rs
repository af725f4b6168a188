//! A small typed builder of PTX.
//!
//! Inside [`kernel`], each operation on a [`Word`], [`Long`], [`Real`] or [`Pred`] appends its
//! instruction, so a generator reads like the kernel. Rust's own loops unroll; [`repeat`] and
//! [`when`] branch on the GPU. Generators import this whole module, as their language.

/// Appends one instruction.
macro_rules! emit {
    ($($format:tt)*) => { $crate::backend::cuda::ptx::append(format_args!($($format)*)) };
}

/// Appends one instruction whose first argument is a new register, and gives that register.
macro_rules! define {
    ($register:expr, $format:literal $(, $argument:expr)*) => {{
        let register = $register;
        emit!($format, register $(, $argument)*);
        register
    }};
}

mod hopper;
mod integer;
mod matrix;
mod memory;
mod packed;
mod real;
mod threads;

use std::cell::RefCell;
use std::fmt::{self, Display, Write};

pub(super) use self::{
    hopper::*, integer::*, matrix::*, memory::*, packed::*, real::*, threads::*,
};

/// The instruction sets that kernels are written for. Each also runs on all later GPUs, except for
/// `Sm90a`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Target {
    #[default]
    Sm60,
    Sm75,
    Sm80,
    Sm90,
    /// This target has `wgmma`, and runs only on compute capability 9.0.
    Sm90a,
}

impl Target {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sm60 => "sm_60",
            Self::Sm75 => "sm_75",
            Self::Sm80 => "sm_80",
            Self::Sm90 => "sm_90",
            Self::Sm90a => "sm_90a",
        }
    }
}

/// The launch configuration of a kernel, apart from its grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block {
    pub threads: u32,
    pub shared_bytes: u32,
    /// The blocks that must fit one multiprocessor's registers together.
    pub blocks_per_sm: u32,
    /// The blocks in a cluster.
    pub cluster: u32,
    /// The tensor maps that follow the arguments.
    pub tensor_maps: u32,
}

impl Block {
    pub const fn plain(threads: u32, shared_bytes: u32, blocks_per_sm: u32) -> Self {
        Self { threads, shared_bytes, blocks_per_sm, cluster: 1, tensor_maps: 0 }
    }
}

/// The kernel that this thread is writing.
#[derive(Default)]
struct Draft {
    target: Target,
    /// The variables of the module, which come before its kernel.
    variables: String,
    /// The code that computes the `lane_constants`, which runs before the body.
    prologue: String,
    /// Each lane's value of each register that [`lane_constant`] has made.
    lane_constants: Vec<([Word; WARP as usize], Word)>,
    body: String,
    /// The offsets of the set of arguments that is being read, and of the last set that was read.
    arguments_offset: usize,
    last_arguments_offset: usize,
    words: u32,
    longs: u32,
    flags: u32,
    labels: u32,
}

thread_local! {
    static DRAFT: RefCell<Draft> = RefCell::default();
}

/// Writes the module of one kernel, which runs `body`. The kernel takes a value of type
/// `Arguments`, and a second one if `body` calls [`with_second_arguments`].
pub(super) fn kernel<Arguments>(
    name: &str,
    target: Target,
    block: Block,
    body: impl FnOnce(),
) -> String {
    DRAFT.set(Draft { target, ..Draft::default() });
    body();
    let Draft { variables, prologue, body, last_arguments_offset, words, longs, flags, .. } =
        DRAFT.take();
    let Block { threads, blocks_per_sm, cluster, .. } = block;
    let (target, bytes) = (target.name(), last_arguments_offset + size_of::<Arguments>());
    let maps: String = (0..block.tensor_maps)
        .map(|index| format!(", .param .align 64 .b8 map{index}[128]"))
        .collect();
    let cluster =
        if cluster > 1 { format!(" .reqnctapercluster {cluster}, 1, 1") } else { String::new() };
    format!(
        ".version 8.0\n.target {target}\n.address_size 64\n\
         .extern .shared .align 1024 .b8 block_memory[];\n{variables}\
         .visible .entry {name}(.param .align 8 .b8 arguments[{bytes}]{maps})\n\
         .maxntid {threads}, 1, 1 .minnctapersm {blocks_per_sm}{cluster} {{\n\
         .reg .b32 %r<{}>;\n.reg .b64 %d<{}>;\n.reg .pred %p<{}>;\n{prologue}{body}ret;\n}}\n",
        words + 1,
        longs + 1,
        flags + 1,
    )
}

/// Runs `body` with the kernel's second set of arguments in place of its first.
pub(super) fn with_second_arguments<Arguments, T>(body: impl FnOnce() -> T) -> T {
    let offset = size_of::<Arguments>();
    DRAFT.with_borrow_mut(|draft| {
        (draft.arguments_offset, draft.last_arguments_offset) = (offset, offset);
    });
    let result = body();
    DRAFT.with_borrow_mut(|draft| draft.arguments_offset = 0);
    result
}

/// A value that depends only on the lane, computed once at the start of the kernel. The compiler would
/// compute it again in each iteration of a loop, so a shuffle hides how it was made.
pub(super) fn lane_constant(of_lane: impl Fn(Word) -> Word) -> Word {
    let values = std::array::from_fn(|lane| of_lane(Word::Constant(lane as u32)));
    let is_same = |it: &&(_, Word)| it.0 == values;
    match DRAFT.with_borrow(|draft| draft.lane_constants.iter().find(is_same).copied()) {
        Some((_, register)) => return register,
        None if values == [values[0]; _] => return values[0],
        None => {}
    }
    let swap = || DRAFT.with_borrow_mut(|it| std::mem::swap(&mut it.prologue, &mut it.body));
    swap();
    let register = shuffle(of_lane(lane()), lane());
    swap();
    DRAFT.with_borrow_mut(|draft| draft.lane_constants.push((values, register)));
    register
}

/// The address of the argument at this offset in the current set.
fn argument_address(offset: usize) -> String {
    format!("arguments+{}", DRAFT.with_borrow(|draft| draft.arguments_offset) + offset)
}

/// The instruction set of the kernel that is being written.
pub(super) fn target() -> Target {
    DRAFT.with_borrow(|draft| draft.target)
}

fn append(instruction: fmt::Arguments<'_>) {
    DRAFT.with_borrow_mut(|draft| {
        // Writing to a string can't fail.
        let _ = writeln!(draft.body, "{instruction}");
    });
}

/// Increments one of the draft's counters, and returns its new value.
fn count(counter: impl FnOnce(&mut Draft) -> &mut u32) -> u32 {
    DRAFT.with_borrow_mut(|draft| {
        let counter = counter(draft);
        *counter += 1;
        *counter
    })
}

/// Formats registers as one vector operand: `{a, b}`.
fn list(registers: &[impl Display]) -> String {
    let names: Vec<_> = registers.iter().map(ToString::to_string).collect();
    format!("{{{}}}", names.join(", "))
}

fn label() -> String {
    format!("L{}", count(|draft| &mut draft.labels))
}

/// Runs `body` in the threads where `condition` holds.
pub(super) fn when(condition: Pred, body: impl FnOnce()) {
    let end = label();
    if condition != Pred::ALWAYS {
        emit!("@!{condition} bra {end};");
    }
    body();
    emit!("{end}:");
}

/// Runs one of two bodies.
pub(super) fn either(condition: Pred, then: impl FnOnce(), otherwise: impl FnOnce()) {
    let end = label();
    when(condition, || {
        then();
        emit!("bra {end};");
    });
    otherwise();
    emit!("{end}:");
}

/// Runs `body` once, and again while it returns true.
pub(super) fn repeat(body: impl FnOnce() -> Pred) {
    let start = label();
    emit!("{start}:\n.pragma \"nounroll\";");
    let again = body();
    emit!("{}bra {start};", again.guard());
}

/// Runs `body` for `start`, `start + step` and so on, below `end`.
pub(super) fn for_each(start: Word, end: Word, step: impl Into<Word>, body: impl FnOnce(Word)) {
    let index = start.variable();
    when(index.below(end), || {
        repeat(|| {
            body(index);
            index.set(index + step);
            index.below(end)
        });
    });
}

/// Ends the threads where `condition` holds.
pub(super) fn exit_if(condition: Pred) {
    emit!("{}ret;", condition.guard());
}
