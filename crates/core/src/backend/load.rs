//! Brings a model's tensors into memory.

use std::sync::Mutex;

use strata_kernels::cpu::Pool;
use strata_kernels::{Arena, Bytes, Device, Expert, Matrix};

use super::LoadError;
use super::plan::{HostPlan, Sizes};
use crate::layers::{ExpertTensors, Table, Weights};
use crate::model::Spec;
use crate::store::Tensor;

/// What one thread reads at a time, and how many such pieces lie between two reports of progress.
const PIECE_BYTES: usize = 4 << 20;
const PIECES_PER_REPORT: usize = 16;

/// Hears what is being done, how many bytes of it are, and their total.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);

pub struct Loader<'a> {
    pool: &'a Pool,
    plan: &'a HostPlan,
    progress: Progress<'a>,
    done: u64,
    total: u64,
}

impl<'a> Loader<'a> {
    pub fn new(pool: &'a Pool, plan: &'a HostPlan, sizes: &Sizes, progress: Progress<'a>) -> Self {
        let total = sizes.dense + sizes.embedding + if plan.experts_in_ram { sizes.experts } else { 0 };
        Self { pool, plan, progress, done: 0, total: total as u64 }
    }

    pub fn dense<D: Device>(&mut self, spec: &Spec, device: &D) -> Result<Weights<D>, LoadError> {
        let manifest = &spec.manifest;
        let embedding = self.read(&manifest.tables[spec.embedding.0])?;
        let mut weights = Weights { matrices: Vec::new(), vectors: Vec::new(), tables: Vec::new() };
        for (index, tensor) in manifest.matrices.iter().enumerate() {
            let tied = spec.tied_output.is_some_and(|output| output.0 == index);
            weights.matrices.push(device.matrix(if tied { embedding.clone() } else { self.read(tensor)? })?);
        }
        for tensor in &manifest.vectors {
            let (values, rows, cols) = (tensor.floats(0..tensor.rows())?, tensor.rows(), tensor.cols());
            weights
                .vectors
                .push(device.vector((0..rows * cols).map(|at| values[at % rows * cols + at / rows]).collect())?);
            self.advance(4 * values.len());
        }
        for (index, tensor) in manifest.tables.iter().enumerate() {
            weights.tables.push(Table(if index == spec.embedding.0 {
                vec![embedding.clone()]
            } else {
                tensor.map()?
            }));
        }
        Ok(weights)
    }

    /// Each layer's experts. `in_ram` is shown every arena that they are read into.
    pub fn experts(&mut self, spec: &Spec, mut in_ram: impl FnMut(&Bytes)) -> Result<Vec<Vec<Expert>>, LoadError> {
        spec.manifest.experts.iter().map(|layer| self.layer(layer, &mut in_ram)).collect()
    }

    fn layer(&mut self, layer: &ExpertTensors, show: &mut impl FnMut(&Bytes)) -> Result<Vec<Expert>, LoadError> {
        let in_ram = layer.stacks.iter().filter(|_| self.plan.experts_in_ram);
        let stacks = in_ram.map(|stack| self.read(stack)).collect::<Result<Vec<_>, _>>()?;
        stacks.iter().for_each(|stack| show(stack.bytes()));
        let matrix = |which: usize, expert: usize| -> Result<Matrix, LoadError> {
            let rows = layer.stacks[which].rows() / layer.count;
            let rows = expert * rows..(expert + 1) * rows;
            Ok(match stacks.get(which) {
                Some(stack) => stack.slice(rows),
                None => layer.stacks[which].select([rows]).map()?.remove(0),
            })
        };
        let expert = |index| Ok(Expert { gate: matrix(0, index)?, up: matrix(1, index)?, down: matrix(2, index)? });
        (0..layer.count).map(expert).collect()
    }

    fn read(&mut self, tensor: &Tensor) -> Result<Matrix, LoadError> {
        let mut arena = Arena::new(tensor.bytes()).map_err(LoadError::System)?;
        let (rows, failure) = (PIECE_BYTES.div_ceil(tensor.row_bytes()), Mutex::new(Ok(())));
        for (round, bytes) in arena.chunks_mut(PIECES_PER_REPORT * rows * tensor.row_bytes()).enumerate() {
            self.pool.pieces(bytes, rows * tensor.row_bytes(), |piece, bytes| {
                if let Err(error) = tensor.read((round * PIECES_PER_REPORT + piece) * rows, bytes) {
                    *failure.lock().expect("no task panics") = Err(error);
                }
            });
            self.advance(bytes.len());
        }
        failure.into_inner().expect("no task panics")?;
        if !self.plan.keep_file_cached {
            tensor.uncache();
        }
        Ok(Matrix::new(tensor.format, tensor.rows(), tensor.cols(), arena.freeze()))
    }

    fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        (self.progress)("reading weights", self.done, self.total);
    }
}
