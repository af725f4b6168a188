//! What the commands' arguments have in common.

use std::ffi::OsStr;
use std::str::FromStr;

use anyhow::Result;
use bytesize::ByteSize;
use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use gemmux::{Device, Precision};

use crate::operand::Operand;

/// Where a product of host matrices runs.
#[derive(clap::Args)]
pub struct Place {
    /// Where to multiply: auto, a device such as cpu or cuda:0, or a list such as cpu,cuda:0 that
    /// shares the work [default: GEMMUX_DEVICE, or auto]
    #[arg(short, long)]
    device: Option<String>,
    /// The most of each GPU's memory to use, such as 2GiB [default: GEMMUX_MEMORY_LIMIT, or three
    /// quarters]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
}

impl Place {
    pub fn open(&self) -> Result<Device> {
        let device = open_device(self.device.as_deref())?;
        Ok(match self.memory_limit {
            Some(size) => device.with_memory_limit(size.as_u64())?,
            None => device,
        })
    }
}

/// The named device, or else what `GEMMUX_DEVICE` names.
pub fn open_device(name: Option<&str>) -> gemmux::Result<Device> {
    name.map_or_else(Device::from_env, Device::open)
}

/// How A and B are stored and multiplied.
#[derive(clap::Args)]
pub struct Method {
    /// Swap the last two axes of A
    #[arg(long)]
    pub transpose_a: bool,
    /// Swap the last two axes of B, as for the weight of a linear layer
    #[arg(long)]
    pub transpose_b: bool,
    /// Which methods may be used
    #[arg(long, default_value_t, value_parser = one_of(Precision::ALL, Precision::name))]
    pub precision: Precision,
    /// Give each row the same bits, whatever rows are beside it [default: GEMMUX_INVARIANT]
    #[arg(long)]
    pub invariant: bool,
}

impl Method {
    /// A and B, given the arrays as they are stored.
    pub fn operands<'a>(&self, a: Operand<'a>, b: Operand<'a>) -> [Operand<'a>; 2] {
        [if self.transpose_a { a.t() } else { a }, if self.transpose_b { b.t() } else { b }]
    }
}

/// Parses one of the library's fixed names, and lists them in `--help`.
pub fn one_of<T>(all: &'static [T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T>
where
    T: Copy + FromStr<Err = gemmux::Error> + Send + Sync,
{
    OneOf { all, name }
}

/// Clap's own parser would suggest the name that is spelt most alike, which may mean something else.
#[derive(Clone)]
struct OneOf<T: 'static> {
    all: &'static [T],
    name: fn(T) -> &'static str,
}

impl<T: Copy + FromStr<Err = gemmux::Error> + Send + Sync> TypedValueParser for OneOf<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        StringValueParser::new().try_map(|name| name.parse()).parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.all.iter().map(|&it| (self.name)(it).into())))
    }
}

/// The named devices, or else what `GEMMUX_DEVICE` names, with `auto` standing for all.
pub fn each_device(names: &[String]) -> Result<Vec<Device>> {
    let named = match names {
        [] => vec![Device::from_env()?],
        _ => names.iter().map(|name| Device::open(name)).collect::<Result<_, _>>()?,
    };
    if named.iter().all(|device| device.name() != "auto") {
        return Ok(named.iter().flat_map(Device::members).collect());
    }
    Ok(gemmux::devices().devices.iter().map(|info| info.name.parse()).collect::<Result<_, _>>()?)
}
