//! Casts between floating-point types, rounding to nearest even as PyTorch does.

use half::{bf16, f16};

use super::view::DType;
use crate::device::{Float, Runs};
use crate::error::{Error, Result};

impl Float {
    fn of(name: &str, bytes: usize) -> Option<Self> {
        match (name, bytes) {
            ("float16", 2) => Some(Self::F16),
            ("bfloat16", 2) => Some(Self::Bf16),
            ("float32", 4) => Some(Self::F32),
            ("float64", 8) => Some(Self::F64),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cast(Float, Float);

impl Cast {
    pub fn check_target(to: &DType) -> Result<()> {
        match Float::of(to.name(), to.bytes()) {
            Some(Float::F64) | None => Err(Error::InvalidArgument(format!(
                "weights cannot be cast to {}; `dtype` takes bfloat16, float16 or float32",
                to.name()
            ))),
            Some(_) => Ok(()),
        }
    }

    /// `None` for a type that stays as it is, such as an integer or float8.
    pub fn between(from: &str, from_bytes: usize, to: &DType) -> Option<Self> {
        let (from, to) = (Float::of(from, from_bytes)?, Float::of(to.name(), to.bytes())?);
        (from != to).then_some(Self(from, to))
    }

    pub fn for_kernel(self) -> u64 {
        Runs::cast(self.0, self.1)
    }

    /// PyTorch too rounds a float64 to float32 first.
    pub fn apply(self, from: &[u8], to: &mut [u8]) {
        match self.0 {
            Float::F16 => self.store(from, to, |it| f16::from_ne_bytes(it).to_f32()),
            Float::Bf16 => self.store(from, to, |it| bf16::from_ne_bytes(it).to_f32()),
            Float::F32 => self.store(from, to, f32::from_ne_bytes),
            Float::F64 => self.store(from, to, |it| f64::from_ne_bytes(it) as f32),
        }
    }

    fn store<const N: usize>(self, from: &[u8], to: &mut [u8], load: impl Fn([u8; N]) -> f32) {
        match self.1 {
            Float::F16 => map(from, to, |it| f16::from_f32(load(it)).to_ne_bytes()),
            Float::Bf16 => map(from, to, |it| bf16::from_f32(load(it)).to_ne_bytes()),
            Float::F32 => map(from, to, |it| load(it).to_ne_bytes()),
            Float::F64 => map(from, to, |it| f64::from(load(it)).to_ne_bytes()),
        }
    }
}

fn map<const N: usize, const M: usize>(
    from: &[u8],
    to: &mut [u8],
    it: impl Fn([u8; N]) -> [u8; M],
) {
    for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *to = it(*from);
    }
}
