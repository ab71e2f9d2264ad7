//! How fast the pool's threads can read memory, which bounds decoding.

use std::time::Instant;

use super::Cpu;
use crate::Arena;
use crate::simd::vectorized;

const BYTES: usize = 768 << 20;
/// A core reads several distant places faster than one.
const STREAMS: usize = 8;

impl Cpu {
    /// Bytes per second, in the best of a few runs.
    pub fn measure_bandwidth(&self) -> std::io::Result<f64> {
        let mut memory = Arena::new(BYTES)?;
        let isa = self.isa;
        let mut best = 0f64;
        self.pool.pieces(&mut memory, 2 << 20, |_, bytes| bytes.fill(1));
        for _ in 0..6 {
            let start = Instant::now();
            self.pool.pieces(
                bytemuck::cast_slice_mut::<_, [u64; 8]>(&mut memory),
                (1 << 17) + 17 * STREAMS,
                |_, lines| {
                    let mut sums = [0; 8];
                    let len = lines.len() / STREAMS;
                    vectorized!(
                        isa,
                        for line in 0..len {
                            for stream in 0..STREAMS {
                                sums = std::array::from_fn(|word| sums[word] ^ lines[stream * len + line][word]);
                            }
                        }
                    );
                    std::hint::black_box(sums);
                },
            );
            best = best.max(BYTES as f64 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
