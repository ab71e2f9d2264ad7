//! Sums, activations and gates, value by value.

use super::math::{self, gelu_erf, gelu_tanh, sigmoid};
use super::{Cpu, Rows};
use crate::{Activation, Gelu};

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
    let is_silu = activation == Activation::Silu;
    cpu.update_rows(
        x,
        #[inline(always)]
        |row, x| match *gates.row(row) {
            [gate] => {
                let factor = if is_silu { math::silu(gate) } else { sigmoid(gate) };
                for x in x.iter_mut() {
                    *x *= factor;
                }
            }
            ref gates => {
                for (x, &gate) in x.iter_mut().zip(gates) {
                    *x *= sigmoid(gate) * if is_silu { gate } else { 1.0 };
                }
            }
        },
    );
}

pub(super) fn silu(cpu: &Cpu, x: &mut Rows, factor: f32) {
    cpu.update_rows(
        x,
        #[inline(always)]
        |_, x| {
            for x in x {
                *x = math::silu(factor * *x);
            }
        },
    );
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
