//! Times an encoder, a convolution and a gradient on burn's `Flex` back end.

use burn::backend::{Autodiff, Flex};
use burn::nn::conv::Conv2dConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::prelude::{Backend, Tensor, TensorData};
use programs::{time, value};

const WIDTH: usize = 384;

fn tensor<B: Backend, const RANK: usize>(shape: [usize; RANK]) -> Tensor<B, RANK> {
    let values = Vec::from_iter((0..shape.iter().product()).map(value));
    Tensor::from_data(TensorData::new(values, shape), &Default::default())
}

fn main() {
    let device = Default::default();
    <Flex as Backend>::seed(&device, 0);
    let config = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 12, 6).with_dropout(0.0);

    let encoder = config.init::<Flex>(&device);
    for tokens in [1, 16, 128, 512] {
        let input = tensor([1, tokens, WIDTH]);
        time(&format!("encoder, {tokens} tokens"), || {
            encoder.forward(TransformerEncoderInput::new(input.clone())).abs().sum().into_scalar()
        });
    }

    let convolution = Conv2dConfig::new([64, 128], [3, 3]).init::<Flex>(&device);
    let images = tensor([8, 64, 56, 56]);
    time("convolution", || convolution.forward(images.clone()).abs().sum().into_scalar());

    let encoder = config.init::<Autodiff<Flex>>(&device);
    let input = tensor([1, 128, WIDTH]).require_grad();
    time("gradient", || {
        let output = encoder.forward(TransformerEncoderInput::new(input.clone()));
        let gradients = output.abs().sum().backward();
        input.grad(&gradients).expect("the input asks for one").abs().sum().into_scalar()
    });
}
