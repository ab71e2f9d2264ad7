//! Sums, activations and gates, value by value.

use super::math::{gelu_erf, gelu_tanh, sigmoid, silu};
use super::{Cpu, Rows};
use crate::{Activation, Function, Gelu};

pub(super) fn add(cpu: &Cpu, x: &mut Rows, y: &Rows, factor: f32) {
    assert_eq!(x.width(), y.width());
    let y = y.view();
    cpu.update_rows(
        x,
        #[inline(always)]
        |row, x| {
            for (x, y) in x.iter_mut().zip(y.row(row)) {
                *x += factor * y;
            }
        },
    );
}

pub(super) fn gate(cpu: &Cpu, x: &mut Rows, gates: &Rows, activation: Activation) {
    assert!([1, x.width()].contains(&gates.width()));
    let gates = gates.view();
    cpu.update_rows(
        x,
        #[inline(always)]
        |row, x| {
            if gates.width > 1 {
                return activate(x, gates.row(row), activation);
            }
            let mut factor = [1.0];
            activate(&mut factor, gates.row(row), activation);
            for x in x {
                *x *= factor[0];
            }
        },
    );
}

#[inline(always)]
pub(super) fn activate(x: &mut [f32], gates: &[f32], activation: Activation) {
    // A loop for each, so that all of them vectorize.
    macro_rules! each {
        (|$x:ident, $gate:ident| $result:expr) => {
            for (value, &$gate) in x.iter_mut().zip(gates) {
                let $x = *value;
                *value = $result;
            }
        };
    }
    match activation {
        Activation::Sigmoid => each!(|x, gate| x * sigmoid(gate)),
        Activation::Silu => each!(|x, gate| x * silu(gate)),
        Activation::Gelu => each!(|x, gate| x * gelu_tanh(gate)),
        Activation::Relu => each!(|x, gate| x * gate.max(0.0)),
        Activation::ClampedSilu { limit } => each!(|x, gate| x.clamp(-limit, limit) * silu(gate.min(limit))),
        Activation::OffsetSilu { limit } => {
            each!(|x, gate| (x.clamp(-limit, limit) + 1.0) * gate.min(limit) * sigmoid(1.702 * gate.min(limit)))
        }
    }
}

pub(super) fn apply(cpu: &Cpu, x: &mut Rows, function: Function) {
    cpu.update_rows(
        x,
        #[inline(always)]
        |_, x| match function {
            Function::Scale(factor) => {
                for x in x {
                    *x *= factor;
                }
            }
            Function::Silu(factor) => {
                for x in x {
                    *x = silu(factor * *x);
                }
            }
            Function::SoftCap(cap) => {
                for x in x {
                    *x = cap * (2.0 * sigmoid(2.0 / cap * *x) - 1.0);
                }
            }
            Function::ReluSquared => {
                for x in x {
                    *x *= x.max(0.0);
                }
            }
        },
    );
}

pub(super) fn concat(cpu: &Cpu, parts: &[&Rows], heads: usize) -> Rows {
    assert!(parts.iter().all(|part| part.width().is_multiple_of(heads)));
    let rows = parts[0].rows();
    let parts = Vec::from_iter(parts.iter().map(|part| part.view()));
    cpu.map_rows(rows, parts.iter().map(|part| part.width).sum(), |row, mut y| {
        for head in 0..heads {
            for part in &parts {
                let dim = part.width / heads;
                let to = y.split_off_mut(..dim).expect("it is as wide as all parts");
                to.copy_from_slice(&part.row(row)[head * dim..][..dim]);
            }
        }
    })
}

pub(super) fn bias(cpu: &Cpu, x: &mut Rows, bias: &[f32], gelu: Option<Gelu>) {
    assert_eq!(x.width(), bias.len());
    cpu.update_rows(
        x,
        #[inline(always)]
        |_, x| {
            for (x, bias) in x.iter_mut().zip(bias) {
                *x += bias;
            }
            match gelu {
                Some(Gelu::Tanh) => {
                    for x in x {
                        *x = gelu_tanh(*x);
                    }
                }
                Some(Gelu::Erf) => {
                    for x in x {
                        *x = gelu_erf(*x);
                    }
                }
                None => {}
            }
        },
    );
}

pub(super) fn resize_heads(cpu: &Cpu, x: &Rows, from: usize, to: usize) -> Rows {
    assert!(x.width().is_multiple_of(from));
    let rows = x.rows();
    let x = x.view();
    let kept = from.min(to);
    cpu.map_rows(rows, x.width / from * to, |row, y| {
        for (y, x) in y.chunks_exact_mut(to).zip(x.row(row).chunks_exact(from)) {
            y[..kept].copy_from_slice(&x[..kept]);
            y[kept..].fill(0.0);
        }
    })
}
