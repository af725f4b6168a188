//! A [`Combination`] over any number of axes.

use std::array;

use crate::backend::{Address, Backend};
use crate::error::Result;
use crate::format::Combination;
use crate::problem::M_AXIS;
use crate::tensor::{AXES, Region, Sizes, Strides};

/// The source and the target of a combination, as arrays over a product's axes.
pub(crate) struct Combined<'a> {
    pub lens: Sizes,
    /// The axes of the columns and the rows. The batch axes are the only others that count.
    pub matrix_axes: [usize; 2],
    pub source: (Address<'a>, Strides),
    /// It is written once along a batch axis with a stride of 0.
    pub target: (Address<'a>, Strides),
}

impl Combined<'_> {
    /// Queues `like` with these sizes and strides. One pass covers the longest batch axis, and a loop
    /// covers the others.
    ///
    /// # Safety
    /// As for [`Backend::combine`].
    pub unsafe fn run(&self, device: &dyn Backend, like: Combination) -> Result<()> {
        let Self { lens, matrix_axes: [cols, rows], source, target } = self;
        let is_batch = |axis: usize| axis > M_AXIS && target.1[axis] != 0;
        let mut batch: Sizes = array::from_fn(|axis| if is_batch(axis) { lens[axis] } else { 1 });
        let longest = (M_AXIS + 1..AXES).max_by_key(|&axis| batch[axis]).unwrap_or(AXES - 1);
        let lens = [lens[*cols], lens[*rows], std::mem::replace(&mut batch[longest], 1)];
        let strides = [source.1, target.1].map(|all| [all[*cols], all[*rows], all[longest]]);
        let job = Combination { lens, strides, ..like }.along_target();
        // SAFETY: the caller's contract, and each pass is a part of the arrays.
        let run = |from, to| unsafe { device.combine(&job, from, to) };
        if batch == [1; AXES] {
            return run(source.0, target.0);
        }
        Region::whole(batch).pieces([1; AXES]).try_for_each(|part| {
            let [from, to] = [(source, job.types[0]), (target, job.types[1])]
                .map(|(it, dtype)| it.0.moved_by(part.offset(&it.1) * dtype.size() as isize));
            run(from, to)
        })
    }
}
