//! Copies between matrices of any two integer types. They pack operands and store sums.

use crate::backend::Address;
use crate::backend::cpu::product::host;
use crate::format::{DType, Integer};
use crate::problem::Matrix;

/// A transposing copy reads this many rows of its source at a time, which fit one set of L1.
const STRIP: usize = 8;

/// A strided matrix of integers, without its sizes.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Integers {
    pub origin: *mut u8,
    /// The bytes from one row to the next, and from one column to the next.
    pub strides: [isize; 2],
    pub format: Integer,
}

impl Integers {
    pub fn new(origin: Address<'_>, matrix: Matrix, dtype: DType) -> Self {
        let strides = [matrix.row_stride, matrix.col_stride].map(|it| it * dtype.size() as isize);
        Self { origin: host(origin), strides, format: dtype.as_integer().unwrap_or(Integer::Bool) }
    }

    /// A matrix with contiguous rows that start `row_len` elements apart.
    pub fn row_major(origin: *mut u8, row_len: usize, format: Integer) -> Self {
        Self { origin, strides: [row_len, 1].map(|it| (it * format.size()) as isize), format }
    }

    #[inline]
    pub fn at(self, row: usize, col: usize) -> Self {
        let offset = row as isize * self.strides[0] + col as isize * self.strides[1];
        Self { origin: self.origin.wrapping_offset(offset), ..self }
    }

    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Every `step`th row.
    pub fn every(self, step: usize) -> Self {
        Self { strides: [self.strides[0] * step as isize, self.strides[1]], ..self }
    }

    /// The bits, with a sign, that hold every value in so many rows and columns.
    ///
    /// # Safety
    /// Those elements must be valid.
    pub unsafe fn bits(self, (rows, cols): (usize, usize)) -> u32 {
        let (matrix, rows, cols) = match self.strides[0].abs() < self.strides[1].abs() {
            true => (self.transposed(), cols, rows),
            false => (self, rows, cols),
        };
        // The highest bit that `$mark` sets tells a value's width.
        macro_rules! scan {
            ($type:ty, $mark:expr) => {{
                let of_row = |row: usize| {
                    let first = matrix.at(row, 0).origin.cast::<$type>();
                    // SAFETY: each element is within the rows and columns that the caller guarantees.
                    let at = |col: usize| unsafe { first.byte_offset(col as isize * matrix.strides[1]).read() };
                    match matrix.strides[1] == size_of::<$type>() as isize {
                        // SAFETY: as above, and the row is contiguous.
                        true => unsafe { std::slice::from_raw_parts(first, cols) }.iter().fold(0, |all, &it| all | $mark(it)),
                        false => (0..cols).fold(0, |all, col| all | $mark(at(col))),
                    }
                };
                <$type>::BITS - (0..rows).fold(0 as $type, |all, row| all | of_row(row)).leading_zeros()
            }};
        }
        match self.format {
            Integer::Signed(4) => scan!(u32, |it: u32| it ^ (it << 1)),
            Integer::Signed(8) => scan!(u64, |it: u64| it ^ (it << 1)),
            Integer::Unsigned(4) => scan!(u32, |it: u32| it) + 1,
            Integer::Unsigned(8) => scan!(u64, |it: u64| it) + 1,
            narrow => narrow.bits(),
        }
    }

    /// Copies so many rows and columns. A value that doesn't fit the target wraps around, or is true.
    ///
    /// # Safety
    /// Those elements of both must be valid, and nothing else may access the target's.
    pub unsafe fn copy_to(self, target: Self, (rows, cols): (usize, usize)) {
        let [down, along] = target.strides.map(isize::unsigned_abs);
        let (from, to, size) = match rows > 1 && (cols == 1 || down < along) {
            true => (self.transposed(), target.transposed(), (cols, rows)),
            false => (self, target, (rows, cols)),
        };
        macro_rules! from {
            ($widen:expr) => {
                match to.format {
                    Integer::Bool => copy(from, to, size, |it| u8::from($widen(it) != 0)),
                    format => match format.size() {
                        1 => copy(from, to, size, |it| $widen(it) as u8),
                        2 => copy(from, to, size, |it| $widen(it) as u16),
                        4 => copy(from, to, size, |it| $widen(it) as u32),
                        _ => copy(from, to, size, $widen),
                    },
                }
            };
        }
        // SAFETY: the caller's contract, and each arm reads and writes the matrices' own widths.
        unsafe {
            match from.format {
                Integer::Bool => from!(|it: u8| i64::from(it != 0)),
                Integer::Signed(1) => from!(|it: i8| i64::from(it)),
                Integer::Signed(2) => from!(|it: i16| i64::from(it)),
                Integer::Signed(4) => from!(|it: i32| i64::from(it)),
                Integer::Unsigned(1) => from!(|it: u8| i64::from(it)),
                Integer::Unsigned(2) => from!(|it: u16| i64::from(it)),
                Integer::Unsigned(4) => from!(|it: u32| i64::from(it)),
                Integer::Signed(_) | Integer::Unsigned(_) => from!(|it: i64| it),
            }
        }
    }
}

#[inline(never)]
unsafe fn copy<S, T>(
    from: Integers,
    to: Integers,
    (rows, cols): (usize, usize),
    convert: impl Fn(S) -> T,
) {
    let steps = [from.strides[1], to.strides[1]];
    let is_contiguous = steps == [size_of::<S>(), size_of::<T>()].map(|size| size as isize);
    let strip =
        if from.strides[0].abs() < steps[0].abs() && rows > 1 { STRIP } else { cols.max(1) };
    for start in (0..cols).step_by(strip) {
        for row in 0..rows {
            let (from, to) =
                (from.at(row, start).origin.cast::<S>(), to.at(row, start).origin.cast::<T>());
            let len = strip.min(cols - start);
            // SAFETY: each element is within the rows and columns that the caller guarantees.
            unsafe {
                if is_contiguous {
                    (0..len).for_each(|it| to.add(it).write(convert(from.add(it).read())));
                    continue;
                }
                for it in 0..len as isize {
                    to.byte_offset(it * steps[1])
                        .write(convert(from.byte_offset(it * steps[0]).read()));
                }
            }
        }
    }
}
