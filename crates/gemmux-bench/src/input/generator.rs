//! Seeded shapes as programs bring them: the layers of published models at any number of rows, their
//! attention, and arbitrary sizes.

use fastrand::Rng;
use serde::Deserialize;

use super::shape::Shape;

/// The sizes of a transformer.
#[derive(Deserialize)]
struct Model {
    name: String,
    width: usize,
    inner: usize,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    vocabulary: usize,
    is_gated: bool,
}

/// How large a platform's shapes may be.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Of rows, and of each arbitrary size.
    pub len: usize,
    pub operations: f64,
    pub elements: usize,
}

impl Limits {
    pub const CPU: Self = Self { len: 2048, operations: 1e10, elements: 1 << 25 };
    pub const GPU: Self = Self { len: 16384, operations: 5e11, elements: 1 << 28 };
}

/// The suites take turns in these proportions.
const SUITES: [&str; 8] =
    ["layer", "decode", "random", "layer", "gradient", "attention", "decode", "random"];

fn log_uniform(random: &mut Rng, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.f64())).round() as usize
}

/// Every other size is rounded up to a `multiple`, as batches often are.
fn size(random: &mut Rng, [least, most]: [usize; 2], multiple: usize) -> usize {
    log_uniform(random, least, most).next_multiple_of(if random.bool() { multiple } else { 1 })
}

impl Model {
    /// One of the linear layers, with its outputs and its inputs.
    fn layer(&self, random: &mut Rng) -> (String, usize, usize) {
        let Self { width, inner, heads, key_heads, head_width, .. } = *self;
        let (name, outputs, inputs) = [
            ("qkv", (heads + 2 * key_heads) * head_width, width),
            ("output", width, heads * head_width),
            ("up", inner * (1 + usize::from(self.is_gated && random.bool())), width),
            ("down", width, inner),
            ("logits", self.vocabulary, width),
        ][random.usize(..9) / 2];
        (format!("{} {name}", self.name), outputs, inputs)
    }

    fn shape(&self, suite: &str, random: &mut Rng, most: usize) -> Shape {
        let (mut what, outputs, inputs) = self.layer(random);
        let rows = size(random, [65, most], 128);
        let ([batch, m, n, k], layout) = match (suite, random.bool()) {
            ("layer", _) => ([1, rows, outputs, inputs], "nt"),
            ("decode", _) => ([1, size(random, [1, 64], 8), outputs, inputs], "nt"),
            ("gradient", true) => ([1, rows, inputs, outputs], "nn"),
            ("gradient", false) => ([1, outputs, inputs, rows], "tn"),
            ("attention", is_scores) => {
                what = format!("{} {}", self.name, if is_scores { "scores" } else { "values" });
                let (batch, tokens) =
                    (self.heads * log_uniform(random, 1, 16), size(random, [64, 2048], 64));
                match is_scores {
                    true => ([batch, tokens, tokens, self.head_width], "nt"),
                    false => ([batch, tokens, self.head_width, tokens], "nn"),
                }
            }
            (_, is_aligned) => {
                what.clear();
                let [m, n, k] = [(); 3].map(|()| {
                    log_uniform(random, 16, most).next_multiple_of(if is_aligned { 8 } else { 1 })
                });
                ([1, m, n, k], ["nn", "nt", "tn", "tt"][random.usize(..4)])
            }
        };
        Shape { suite: suite.into(), what, batch, m, n, k, layout: layout.into(), is_syrk: false }
    }
}

/// A longer list of the same seed starts with the shorter one.
pub fn generate(count: usize, seed: u64, limits: Limits) -> Vec<Shape> {
    let mut reader = csv::Reader::from_reader(&include_bytes!("../../shapes/models.csv")[..]);
    let models: Vec<Model> =
        reader.deserialize().collect::<Result<_, _>>().expect("the list is valid");
    let mut random = Rng::with_seed(seed);
    let within_limits = |suite| loop {
        let shape = models[random.usize(..models.len())].shape(suite, &mut random, limits.len);
        if shape.operations() <= limits.operations && shape.elements() <= limits.elements {
            break shape;
        }
    };
    SUITES.into_iter().cycle().take(count).map(within_limits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::distinct;

    #[test]
    fn shapes_repeat_with_their_seed_and_cover_every_kind() {
        for limits in [Limits::CPU, Limits::GPU] {
            let shapes = generate(300, 1, limits);
            assert_eq!(shapes[..40], generate(40, 1, limits));
            assert_ne!(shapes[..40], generate(40, 2, limits));
            assert!(distinct(shapes.iter().map(Shape::to_string)).len() > 280);
            assert_eq!(distinct(shapes.iter().map(|it| &it.layout)).len(), 4);
            for shape in &shapes {
                assert!(
                    shape.operations() <= limits.operations
                        && shape.to_string().parse::<Shape>().is_ok()
                );
                assert!(
                    (shape.suite == "attention") == (shape.batch > 1)
                        && (shape.suite != "decode" || shape.m <= 64)
                );
            }
        }
    }
}
