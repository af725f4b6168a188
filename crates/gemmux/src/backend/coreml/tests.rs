//! The back end on an interpreter of the models that it makes, and those models in coremltools.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use half::f16;
use prost::Message;

use super::program::{FUNCTION, Shapes};
use super::runtime::{Input, Placement, Runtime, Sums, Units};
use super::{CACHED_MODELS, CoreMl, schema};
use crate::api::Device;
use crate::check::Check;
use crate::{AnyGemm, AnyView, ErrorKind, Gemm, Precision, Quantised, View, WeightFormat};

/// Sums in f16 and pads the rows of its result, as the Neural Engine may.
#[derive(Default)]
struct Interpreter {
    loads: AtomicUsize,
    compute_plans: AtomicUsize,
    drops_a_row: bool,
}

fn decoded(specification: &[u8]) -> Shapes {
    let model = schema::Model::decode(specification).unwrap();
    let (description, program) = (model.description.unwrap(), model.ml_program.unwrap());
    let shape = |feature: &schema::FeatureDescription| {
        let shape = feature.r#type.clone().unwrap().multi_array_type.unwrap().shape;
        std::array::from_fn(|axis| shape[axis] as usize)
    };
    let function = &program.functions[FUNCTION];
    let operations = &function.block_specializations[&function.opset].operations;
    let flag = |parameter: &str| {
        let name = &operations.last().unwrap().inputs[parameter].arguments[0].name;
        let constant = operations.iter().find(|each| each.outputs[0].name == *name).unwrap();
        let value = constant.attributes["val"].immediate_value.clone().unwrap();
        value.tensor.unwrap().bools.unwrap().values[0]
    };
    Shapes {
        inputs: [shape(&description.input[0]), shape(&description.input[1])],
        transposed: ["transpose_x", "transpose_y"].map(flag),
        output: shape(&description.output[0]),
    }
}

impl Runtime for Interpreter {
    type Model = Shapes;

    fn load(&self, specification: &[u8], _: Units) -> crate::Result<Shapes> {
        self.loads.fetch_add(1, Relaxed);
        Ok(decoded(specification))
    }

    fn placement(&self, specification: &[u8], units: Units) -> Placement {
        self.compute_plans.fetch_add(1, Relaxed);
        match (units, decoded(specification).output[1]) {
            (_, 1) => Placement::Cpu,
            (_, 2) => Placement::Unknown,
            (Units::NeuralEngineOrCpu, _) => Placement::NeuralEngine,
            (Units::Any, _) => Placement::Gpu,
        }
    }

    fn predict(
        &self,
        model: &mut Shapes,
        inputs: [Input<'_>; 2],
        finish: &dyn Fn(Sums<'_>) -> crate::Result<()>,
    ) -> crate::Result<()> {
        assert_eq!([inputs[0].shape, inputs[1].shape], model.inputs);
        let get = |operand: usize, index: usize, row: usize, col: usize| {
            let Input { values, shape: [batch, rows, cols] } = inputs[operand];
            let (row, col) = if model.transposed[operand] { (col, row) } else { (row, col) };
            assert!(row < rows && col < cols && values.len() == batch * rows * cols);
            values[(index % batch * rows + row) * cols + col]
        };
        let shape @ [batch, m, n] = model.output;
        let k = model.inputs[0][if model.transposed[0] { 1 } else { 2 }];
        let pitch = n.next_multiple_of(32);
        let mut values = vec![f16::NAN; batch * m * pitch];
        for (at, value) in values.iter_mut().enumerate().filter(|(at, _)| at % pitch < n) {
            let (index, row, col) = (at / pitch / m, at / pitch % m, at % pitch);
            let terms = (0..k).map(|depth| get(0, index, row, depth) * get(1, index, depth, col));
            *value = terms.fold(f16::ZERO, |sum, term| sum + term);
        }
        let values = &values[..values.len() - usize::from(self.drops_a_row) * pitch];
        finish(Sums { values, shape, strides: [m * pitch, pitch, 1] })
    }
}

fn start(runtime: Interpreter) -> (Device, Arc<Interpreter>) {
    let backend = CoreMl::new(runtime, "macOS 15.2".into(), 16);
    let runtime = Arc::clone(&backend.runtime);
    (Device::of(&(Arc::new(backend) as _)), runtime)
}

static ONES: [f16; 256] = [f16::ONE; 256];

/// `rows` by 4 times 4 by 4.
fn product(device: &Device, rows: usize) -> Gemm<'_, f16> {
    let ones = |rows| View::new(&ONES[..4 * rows], [rows, 4]).unwrap();
    Gemm::new(ones(rows), ones(4)).on(device).precision(Precision::Fast)
}

#[test]
fn it_conforms_wherever_f16_sums_are_exact() {
    let check = Check::new(&start(Interpreter::default()).0).unwrap().random_cases(300);
    let report = check.at_most(400_000).run().unwrap();
    assert!(report.passed() && report.cases > 200, "{report}");
}

#[test]
fn only_f16_in_fast_precision_is_accepted() {
    let (device, _) = start(Interpreter::default());
    for precision in [Precision::Accurate, Precision::Strict] {
        let refusal = product(&device, 4).precision(precision).compute().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(refusal.to_string().contains("ask for fast precision"), "{refusal}");
    }
    let single = Gemm::new(&[1.0_f32], &[1.0]).on(&device).precision(Precision::Fast).compute();
    assert!(single.unwrap_err().to_string().starts_with("coreml can't multiply f32"));

    let long = View::strided(&ONES, [1 << 31], [0], 0).unwrap();
    let dot = Gemm::new(long, long).on(&device).precision(Precision::Fast).compute();
    assert!(dot.unwrap_err().to_string().contains("shape [1, 1, 2147483648]"));
}

#[test]
fn quantised_weights_are_decoded_on_the_host() {
    let (device, _) = start(Interpreter::default());
    let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[3; 32]].concat();
    let weights = Quantised::from_blocks(WeightFormat::Q8_0, &block, [1, 32]).unwrap();
    let weights = weights.to(&device).unwrap();
    let ones = AnyView::from(View::new(&ONES[..32], [32]).unwrap());
    let product = AnyGemm::new(ones, weights.t()).precision(Precision::Fast);
    assert_eq!(Vec::from_iter(product.compute().unwrap().values().unwrap()), [48.0]);
}

#[test]
fn a_plan_says_where_the_product_was_placed() {
    let (device, _) = start(Interpreter::default());
    for (rows, kernel, words) in [
        (1, "neural_engine_or_cpu", "placed it on the CPU"),
        (2, "neural_engine_or_cpu", "doesn't say where it placed it"),
        (8, "neural_engine_or_cpu", "placed it on the Neural Engine"),
        (8, "any_processor", "placed it on the GPU"),
    ] {
        let product = product(&device, rows).kernel(kernel);
        let plan = product.plan(&product.compute().unwrap()).unwrap();
        assert!(plan.to_string().ends_with(words), "{plan}");
    }
}

#[test]
fn recent_models_are_kept_and_old_ones_are_not() {
    let (device, runtime) = start(Interpreter::default());
    for rows in (1..=CACHED_MODELS + 1).chain([CACHED_MODELS, 2, 1]) {
        let c = product(&device, rows).compute().unwrap();
        assert_eq!(c.as_slice().unwrap(), vec![f16::from_f32(4.0); 4 * rows]);
    }
    assert_eq!(runtime.loads.load(Relaxed), CACHED_MODELS + 2);
    assert_eq!(runtime.compute_plans.load(Relaxed), 0);
}

#[test]
fn a_short_result_is_an_error() {
    let (device, _) = start(Interpreter { drops_a_row: true, ..Interpreter::default() });
    assert_eq!(product(&device, 3).compute().unwrap_err().kind(), ErrorKind::DeviceFailure);
}

/// What `check_model.py` prints for the model, or its complaint.
fn in_coremltools(shapes: Shapes) -> Result<String, String> {
    let mut python = (Command::new("python3").args(["-c", include_str!("check_model.py")]))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    python.stdin.take().unwrap().write_all(&shapes.specification()).unwrap();
    let output = python.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap().trim().to_owned();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
#[ignore = "needs Python's coremltools"]
fn coremltools_loads_the_model_with_the_right_shapes() {
    let plain =
        Shapes { inputs: [[1, 5, 7], [1, 7, 9]], transposed: [false; 2], output: [1, 5, 9] };
    let batched =
        Shapes { inputs: [[3, 200, 7], [1, 9, 7]], transposed: [false, true], output: [3, 200, 9] };
    let left =
        Shapes { inputs: [[1, 7, 5], [4, 7, 9]], transposed: [true, false], output: [4, 5, 9] };
    for shapes @ Shapes { inputs: [a, b], transposed, output } in [plain, batched, left] {
        assert_eq!(in_coremltools(shapes), Ok(format!("{:?} {transposed:?}", [a, b, output])));
    }
    let complaint = in_coremltools(Shapes { output: [1, 9, 5], ..plain }).unwrap_err();
    assert!(complaint.contains("Mismatch between var types"), "{complaint}");
}
