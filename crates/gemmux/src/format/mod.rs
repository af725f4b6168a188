//! What the numbers are: the table of formats, and the four types that kernels compute in.
//!
//! A [`DType`] says how an operand is stored, and a [`Float`] what a kernel computes in. Back ends
//! match only on `Float`, so a new format can't reach a kernel that doesn't know it: the
//! [decoding rewrite](crate::rewrite) converts it first.

mod combination;
mod conversion;
mod element;
mod float;
mod integer;
mod promotion;
mod quantised;
mod table;

pub(crate) use combination::{Band, Combination, Factor};
pub(crate) use conversion::Conversion;
pub use element::{Element, Promote, ResultOf, Scalar};
pub(crate) use float::Float;
pub(crate) use integer::Integer;
pub(crate) use promotion::Types;
pub(crate) use quantised::{Dequantisation, Quantisation, formats_of};
pub use table::DType;
pub(crate) use table::Decoder;
