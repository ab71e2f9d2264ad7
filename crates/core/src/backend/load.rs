//! Brings a model's tensors into memory.

use std::sync::Mutex;

use strata_kernels::cpu::Pool;
use strata_kernels::{Arena, Bytes, Device, Expert, Isa, Matrix, Packing};

use super::LoadError;
use super::plan::{HostPlan, Sizes};
use crate::layers::{ExpertTensors, Table, Tower, Weights};
use crate::model::Spec;
use crate::store::Tensor;

/// What one thread reads at a time, and how many such pieces lie between two reports of progress.
const PIECE_BYTES: usize = 4 << 20;
const PIECES_PER_REPORT: usize = 16;
const CACHE_LINE_BYTES: usize = 64;

/// Hears what is being done, how many bytes of it are, and their total.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, u64);

pub struct Loader<'a> {
    pool: &'a Pool,
    plan: &'a HostPlan,
    pub stays_in_ram: bool,
    /// Set if only this instruction set will read the weights.
    pub packed_for: Option<Isa>,
    progress: Progress<'a>,
    done: u64,
    total: u64,
}

impl<'a> Loader<'a> {
    pub fn new(pool: &'a Pool, plan: &'a HostPlan, sizes: &Sizes, progress: Progress<'a>) -> Self {
        let total = sizes.dense + sizes.embedding + if plan.experts_in_ram { sizes.experts } else { 0 };
        Self { pool, plan, stays_in_ram: false, packed_for: None, progress, done: 0, total: total as u64 }
    }

    pub fn dense<D: Device>(&mut self, spec: &Spec, device: &D) -> Result<Weights<D>, LoadError> {
        let (manifest, tied) = (&spec.manifest, spec.tied_output.map(|output| output.0));
        let embedding = self.read(&[&manifest.tables[spec.embedding.0]], tied.map(|_| 1))?.1.remove(0);
        let mut weights = Weights { matrices: Vec::new(), vectors: Vec::new(), tables: Vec::new() };
        let tensors: Vec<_> = manifest
            .matrices
            .iter()
            .enumerate()
            .filter(|&(index, _)| Some(index) != tied)
            .map(|(_, tensor)| tensor)
            .collect();
        // What stays in RAM shares an arena, so that small matrices get huge pages too.
        for tensors in tensors.chunks(if self.stays_in_ram { usize::MAX } else { 1 }) {
            for matrix in self.read(tensors, Some(1))?.1 {
                weights.matrices.push(device.matrix(matrix)?);
            }
        }
        if let Some(index) = tied {
            weights.matrices.insert(index, device.matrix(embedding.clone())?);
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

    pub fn encoder<D: Device>(&mut self, tower: &Tower, device: &D) -> Result<Weights<D>, LoadError> {
        self.total += tower.weight_bytes() as u64;
        let mut weights = Weights { matrices: Vec::new(), vectors: Vec::new(), tables: Vec::new() };
        for matrix in self.read(&Vec::from_iter(&tower.manifest.matrices), Some(1))?.1 {
            weights.matrices.push(device.matrix(matrix)?);
        }
        for tensor in &tower.manifest.vectors {
            weights.vectors.push(device.vector(tensor.floats(0..tensor.rows())?)?);
            self.advance(4 * tensor.rows() * tensor.cols());
        }
        Ok(weights)
    }

    /// Each layer's experts. `in_ram` is shown every arena that they are read into.
    pub fn experts(&mut self, spec: &Spec, mut in_ram: impl FnMut(&Bytes)) -> Result<Vec<Vec<Expert>>, LoadError> {
        spec.manifest.experts.iter().map(|layer| self.layer(layer, &mut in_ram)).collect()
    }

    fn layer(&mut self, layer: &ExpertTensors, show: &mut impl FnMut(&Bytes)) -> Result<Vec<Expert>, LoadError> {
        let read =
            self.plan.experts_in_ram.then(|| self.read(&layer.stacks.each_ref(), Some(layer.count))).transpose()?;
        let stacks = read.inspect(|(arena, _)| show(arena)).map_or(Vec::new(), |(_, stacks)| stacks);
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

    /// An arena with the tensors, and their places in it. Each is this many matrices, or else a table to look up in.
    fn read(&mut self, tensors: &[&Tensor], matrices: Option<usize>) -> Result<(Bytes, Vec<Matrix>), LoadError> {
        let room = |tensor: &Tensor| tensor.bytes().next_multiple_of(CACHE_LINE_BYTES);
        let mut arena = Arena::new(tensors.iter().map(|tensor| room(tensor)).sum()).map_err(LoadError::System)?;
        let (mut places, mut start) = (Vec::new(), 0);
        for &tensor in tensors {
            let packing = self.packed_for.zip(matrices);
            let packing =
                packing.and_then(|(isa, count)| Packing::new(isa, tensor.format, tensor.rows() / count, count > 1));
            self.fill(&mut arena[start..][..tensor.bytes()], tensor, packing)?;
            places.push((tensor, start..start + tensor.bytes(), packing));
            start += room(tensor);
        }
        let arena = arena.freeze();
        let matrices = places.into_iter().map(|(tensor, place, packing)| {
            Matrix::new(tensor.format, tensor.rows(), tensor.cols(), arena.slice(place)).with_packing(packing)
        });
        Ok((arena.clone(), matrices.collect()))
    }

    fn fill(&mut self, bytes: &mut [u8], tensor: &Tensor, packing: Option<Packing>) -> Result<(), LoadError> {
        let rows = PIECE_BYTES.div_ceil(tensor.row_bytes()).next_multiple_of(packing.map_or(1, Packing::band_rows));
        let failure = Mutex::new(Ok(()));
        for (round, bytes) in bytes.chunks_mut(PIECES_PER_REPORT * rows * tensor.row_bytes()).enumerate() {
            self.pool.pieces(bytes, rows * tensor.row_bytes(), |piece, bytes| {
                if let Err(error) = tensor.read((round * PIECES_PER_REPORT + piece) * rows, bytes) {
                    *failure.lock().expect("no task panics") = Err(error);
                }
                packing.inspect(|packing| packing.apply(tensor.format, tensor.cols(), bytes));
            });
            self.advance(bytes.len());
        }
        if !self.plan.keep_file_cached {
            tensor.uncache();
        }
        Ok(failure.into_inner().expect("no task panics")?)
    }

    fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        (self.progress)("reading weights", self.done, self.total);
    }
}
