//! What to measure: the shapes, the operands' values, and the options.

pub mod data;
mod generator;
pub mod settings;
pub mod shape;
