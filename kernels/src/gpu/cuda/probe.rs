//! Runs each of the kernels' special instructions by itself, and compares it with what NVIDIA's PTX manual says.

use std::sync::Arc;

use fastrand::Rng;
use half::f16;

use crate::DeviceError;
use crate::gpu::Card;
use crate::gpu::launch::{Shape, arguments};
use crate::gpu::memory::Pinned;
use crate::gpu::queue::Queue;

const LANES: usize = 32;
type Words = [u32; 4];

/// A kernel of probes.cu.
pub struct Probe {
    pub kernel: &'static str,
    operands: fn(&mut Rng, usize) -> Words,
    /// A lane's results, given the operands of the whole warp.
    expected: fn(&[Words], usize) -> Words,
}

pub const PROBES: &[Probe] = &[
    Probe { kernel: "probe_shuffle_xor", operands: any_bits, expected: |warp, lane| word(warp[lane ^ 5][0]) },
    Probe { kernel: "probe_dot4", operands: any_bits, expected: dot4 },
    Probe { kernel: "probe_permute", operands: bytes_and_picks, expected: permute },
    Probe { kernel: "probe_from_half", operands: small_halves, expected: from_half },
    Probe { kernel: "probe_to_halves", operands: floats, expected: to_halves },
    Probe { kernel: "probe_fma_halves", operands: small_halves, expected: fma_halves },
    Probe { kernel: "probe_mma", operands: small_halves, expected: mma },
    Probe {
        kernel: "probe_mma_16_bytes",
        operands: any_bits,
        expected: |warp, lane| mma_bytes(warp, lane, &[[0, 1, 2]]),
    },
    Probe {
        kernel: "probe_mma_32_bytes",
        operands: any_bits,
        expected: |warp, lane| mma_bytes(warp, lane, &[[0, 1, 2], [3, 0, 1]]),
    },
];

impl Probe {
    pub fn run(&self, card: &Arc<Card>) -> Result<(), DeviceError> {
        let mut rng = Rng::with_seed(1);
        let warp: Vec<_> = (0..LANES).map(|lane| (self.operands)(&mut rng, lane)).collect();
        let mut operands = Pinned::new(card, size_of_val(&warp[..]))?;
        let results = Pinned::new(card, operands.bytes)?;
        operands.values_mut().copy_from_slice(&warp);
        let queue = Queue::new(card, 0);
        let arguments = arguments![results.address(), operands.address()];
        queue.launch(("probes", self.kernel), Shape::new([1, 1, 1], LANES), arguments);
        queue.synchronize();
        card.fault()?;
        for (lane, found) in results.values::<Words>().iter().enumerate() {
            let expected = (self.expected)(&warp, lane);
            if *found != expected {
                let given = warp[lane];
                return Err(DeviceError(format!("lane {lane} made {found:x?} of {given:x?}, and not {expected:x?}")));
            }
        }
        Ok(())
    }
}

fn word(bits: u32) -> Words {
    [bits, 0, 0, 0]
}

fn pack(pair: [f32; 2]) -> u32 {
    bytemuck::cast(pair.map(f16::from_f32))
}

fn unpack(bits: u32) -> [f32; 2] {
    bytemuck::cast::<_, [f16; 2]>(bits).map(f16::to_f32)
}

fn any_bits(rng: &mut Rng, _: usize) -> Words {
    [rng.u32(..), rng.u32(..), rng.u32(..1 << 30), rng.u32(..)]
}

fn bytes_and_picks(rng: &mut Rng, _: usize) -> Words {
    [rng.u32(..), rng.u32(..), rng.u32(..) & 0x7777, 0]
}

/// Their products and sums are exact, in whatever order.
fn small_halves(rng: &mut Rng, _: usize) -> Words {
    std::array::from_fn(|_| pack([rng.i8(1..16), rng.i8(-16..0)].map(|quarters| f32::from(quarters) / 4.0)))
}

fn floats(rng: &mut Rng, _: usize) -> Words {
    std::array::from_fn(|_| ((rng.f32() - 0.5) * 10f32.powi(rng.i32(-6..6))).to_bits())
}

fn dot4(warp: &[Words], lane: usize) -> Words {
    let [a, b, sum, _] = warp[lane];
    let mut sum = sum as i32;
    for (a, b) in a.to_le_bytes().into_iter().zip(b.to_le_bytes()) {
        sum += i32::from(a as i8) * i32::from(b as i8);
    }
    word(sum as u32)
}

fn permute(warp: &[Words], lane: usize) -> Words {
    let [low, high, picks, _] = warp[lane];
    let bytes: [u8; 8] = bytemuck::cast([low, high]);
    word(u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(picks >> shift & 7) as usize])))
}

fn from_half(warp: &[Words], lane: usize) -> Words {
    word(unpack(warp[lane][0])[0].to_bits())
}

fn to_halves(warp: &[Words], lane: usize) -> Words {
    word(pack([warp[lane][0], warp[lane][1]].map(f32::from_bits)))
}

fn fma_halves(warp: &[Words], lane: usize) -> Words {
    let [a, b, c, _] = warp[lane].map(unpack);
    word(pack([0, 1].map(|half| a[half] * b[half] + c[half])))
}

/// `mma.m16n8k8`. A lane's operands are its part of the left matrix's upper and lower half, and of the right matrix.
fn mma(warp: &[Words], lane: usize) -> Words {
    let left = |row: usize, k: usize| unpack(warp[row % 8 * 4 + k / 2][row / 8])[k % 2];
    let right = |k: usize, column: usize| unpack(warp[column * 4 + k / 2][2])[k % 2];
    std::array::from_fn(|i| {
        let row = lane / 4 + i / 2 * 8;
        let column = lane % 4 * 2 + i % 2;
        (0..8).map(|k| left(row, k) * right(k, column)).sum::<f32>().to_bits()
    })
}

/// `mma.m16n8k16` on bytes, once for each of the `steps`. Each names a lane's operands that are its part of the left
/// matrix's upper and lower half, and of the right matrix.
fn mma_bytes(warp: &[Words], lane: usize, steps: &[[usize; 3]]) -> Words {
    let byte =
        |index: usize, operand: usize, k: usize| i32::from(warp[index * 4 + k / 4][operand].to_le_bytes()[k % 4] as i8);
    std::array::from_fn(|i| {
        let column = lane % 4 * 2 + i % 2;
        let mut sum = 0;
        for operands in steps {
            sum += (0..16).map(|k| byte(lane / 4, operands[i / 2], k) * byte(column, operands[2], k)).sum::<i32>();
        }
        sum as u32
    })
}
