//! Brings a model's tensors into memory.

use std::sync::Mutex;

use strata_kernels::cpu::Pool;
use strata_kernels::{Arena, Bytes, Device, Expert, Isa, Matrix, Packing};

use super::LoadError;
use super::plan::{HostPlan, Residence, Sizes};
use crate::experts::{HostExperts, Places, RamCache};
use crate::layers::{ExpertTensors, Table, Weights, dense_bytes};
use crate::model::{Model, Part};
use crate::store::Tensor;
use crate::vision::Tower;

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
    /// Those that experts were read into.
    pub expert_arenas: Vec<Bytes>,
    progress: Progress<'a>,
    done: u64,
    total: u64,
}

/// What a tensor is to the kernels, which decides how it may be packed.
#[derive(Clone, Copy)]
enum Role {
    Table,
    Matrix,
    /// So many matrices on top of each other.
    Stack(usize),
}

impl<'a> Loader<'a> {
    pub fn new(pool: &'a Pool, plan: &'a HostPlan, sizes: &Sizes, progress: Progress<'a>) -> Self {
        let total = sizes.dense + sizes.embedding + if plan.experts == Residence::Ram { sizes.experts } else { 0 };
        Self {
            pool,
            plan,
            stays_in_ram: false,
            packed_for: None,
            expert_arenas: Vec::new(),
            progress,
            done: 0,
            total: total as u64,
        }
    }

    /// The host looks their rows up, for all stages.
    pub fn tables(&mut self, model: &Model) -> Result<Vec<Table>, LoadError> {
        let role = if model.tied_output().is_some() { Role::Matrix } else { Role::Table };
        let mut tables = Vec::new();
        for (index, tensor) in model.manifest.tables.iter().enumerate() {
            tables.push(Table(if index == model.embedding.0 {
                self.read(&[tensor], role)?.1
            } else if tensor.can_map() {
                tensor.map()?
            } else {
                self.total += tensor.bytes() as u64;
                self.read(&[tensor], Role::Table)?.1
            }));
        }
        Ok(tables)
    }

    pub fn dense<D: Device>(
        &mut self,
        model: &Model,
        part: &Part,
        tables: &[Table],
        device: &D,
    ) -> Result<Weights<D>, LoadError> {
        let first_matrix = part.matrices.start;
        let tied = model.tied_output().filter(|_| part.is_last).map(|tied| tied.0 - first_matrix);
        let mut tensors = Vec::from_iter(&model.manifest.matrices[part.matrices.clone()]);
        if let Some(tied) = tied {
            tensors.remove(tied);
        }
        // What stays in RAM shares an arena, so that small matrices get huge pages too.
        let mut matrices = Vec::new();
        for tensors in tensors.chunks(if self.stays_in_ram { usize::MAX } else { 1 }) {
            matrices.extend(self.matrices(tensors, device)?);
        }
        if let Some(tied) = tied {
            matrices.insert(tied, device.matrix(tables[model.embedding.0].0[0].clone())?);
        }
        let mut vectors = Vec::new();
        for tensor in &model.manifest.vectors[part.vectors.clone()] {
            let values = tensor.floats(0..tensor.rows())?;
            vectors.push(device.vector(transposed(&values, tensor.rows()))?);
            self.advance(4 * values.len());
        }
        Ok(Weights { first_matrix, first_vector: part.vectors.start, matrices, vectors, tables: tables.into() })
    }

    pub fn encoder<D: Device>(&mut self, tower: &Tower, device: &D) -> Result<Weights<D>, LoadError> {
        self.total += tower.manifest.dense_bytes() as u64;
        let matrices = self.matrices(&Vec::from_iter(&tower.manifest.matrices), device)?;
        let mut vectors = Vec::new();
        for tensor in &tower.manifest.vectors {
            vectors.push(device.vector(tensor.floats(0..tensor.rows())?)?);
            self.advance(4 * tensor.rows() * tensor.cols());
        }
        Ok(Weights { first_matrix: 0, first_vector: 0, matrices, vectors, tables: Vec::new() })
    }

    pub fn experts(&mut self, model: &Model) -> Result<HostExperts, LoadError> {
        let layers = &model.manifest.experts;
        let experts = layers.iter().map(|layer| self.layer_experts(layer)).collect::<Result<_, _>>()?;
        let mut cache = None;
        if let Residence::Cached(budget) = self.plan.experts {
            cache = Some(RamCache::new(layers.iter().map(places).collect(), budget).map_err(LoadError::System)?);
        }
        Ok(HostExperts::new(experts, cache))
    }

    fn layer_experts(&mut self, layer: &ExpertTensors) -> Result<Vec<Expert>, LoadError> {
        let stacks = layer.stacks();
        let mut in_ram = None;
        if self.plan.experts == Residence::Ram {
            let (arena, stacks) = self.read(&stacks, Role::Stack(layer.count))?;
            self.expert_arenas.push(arena);
            in_ram = Some(stacks);
        }
        let matrix = |which: usize, expert: usize| -> Result<Matrix, LoadError> {
            let rows = stacks[which].rows() / layer.count;
            let rows = expert * rows..(expert + 1) * rows;
            Ok(match &in_ram {
                Some(stacks) => stacks[which].slice(rows),
                None => stacks[which].select([rows]).map()?.remove(0),
            })
        };
        let mut experts = Vec::new();
        for index in 0..layer.count {
            let gate = layer.gate.as_ref().map(|_| matrix(0, index)).transpose()?;
            let up = matrix(stacks.len() - 2, index)?;
            let down = matrix(stacks.len() - 1, index)?;
            let mut biases = None;
            if let Some(tensors) = &layer.biases {
                let [gate, up, down] = tensors.each_ref().map(|tensor| tensor.floats(index..index + 1));
                biases = Some([gate?, up?, down?].into());
            }
            experts.push(Expert { gate, up, down, biases, activation: layer.activation });
        }
        self.advance(dense_bytes(&[], layer.biases()));
        Ok(experts)
    }

    fn matrices<D: Device>(&mut self, tensors: &[&Tensor], device: &D) -> Result<Vec<D::Matrix>, LoadError> {
        let (_, matrices) = self.read(tensors, Role::Matrix)?;
        matrices.into_iter().map(|matrix| Ok(device.matrix(matrix)?)).collect()
    }

    /// An arena with the tensors, and their places in it.
    fn read(&mut self, tensors: &[&Tensor], role: Role) -> Result<(Bytes, Vec<Matrix>), LoadError> {
        let mut places = Vec::new();
        let mut end = 0;
        for tensor in tensors {
            let bytes = tensor.rows() * row_bytes(tensor, self.packing(tensor, role));
            places.push(end..end + bytes);
            end += bytes.next_multiple_of(CACHE_LINE_BYTES);
        }
        let mut arena = Arena::new(end).map_err(LoadError::System)?;
        for (tensor, place) in tensors.iter().zip(&places) {
            self.fill(&mut arena[place.clone()], tensor, self.packing(tensor, role))?;
        }
        let arena = arena.freeze();
        let mut matrices = Vec::new();
        for (tensor, place) in tensors.iter().zip(places) {
            let packing = self.packing(tensor, role);
            matrices.push(Matrix::packed(tensor.format, tensor.rows(), tensor.cols(), arena.slice(place), packing));
        }
        Ok((arena, matrices))
    }

    fn packing(&self, tensor: &Tensor, role: Role) -> Option<Packing> {
        let isa = self.packed_for?;
        let packing = match role {
            Role::Table => None,
            Role::Matrix => Packing::new(isa, tensor.format, tensor.rows(), false),
            Role::Stack(count) => Packing::new(isa, tensor.format, tensor.rows() / count, count > 1),
        }?;
        Some(if self.plan.widens { packing.widened(tensor.format) } else { packing })
    }

    fn fill(&mut self, bytes: &mut [u8], tensor: &Tensor, packing: Option<Packing>) -> Result<(), LoadError> {
        let rows = PIECE_BYTES.div_ceil(tensor.row_bytes()).next_multiple_of(packing.map_or(1, Packing::band_rows));
        let row_bytes = row_bytes(tensor, packing);
        let failure = Mutex::new(Ok(()));
        for (round, bytes) in bytes.chunks_mut(PIECES_PER_REPORT * rows * row_bytes).enumerate() {
            self.pool.pieces(bytes, rows * row_bytes, |piece, bytes| {
                let stored = bytes.len() / row_bytes * tensor.row_bytes();
                if let Err(error) = tensor.read((round * PIECES_PER_REPORT + piece) * rows, &mut bytes[..stored]) {
                    *failure.lock().expect("no task panics") = Err(error);
                }
                if let Some(packing) = packing {
                    packing.apply(tensor.format, tensor.cols(), bytes);
                }
            });
            self.advance(bytes.len() / row_bytes * tensor.row_bytes());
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

fn places(layer: &ExpertTensors) -> Vec<Places> {
    let place = |stack: &Tensor, expert: usize| {
        let rows = stack.rows() / layer.count;
        stack.select(std::iter::once(expert * rows..(expert + 1) * rows)).file_range()
    };
    let stacks = [layer.gate.as_ref(), Some(&layer.up), Some(&layer.down)];
    (0..layer.count).map(|expert| stacks.map(|stack| Some(place(stack?, expert)))).collect()
}

/// As it lies in memory.
fn row_bytes(tensor: &Tensor, packing: Option<Packing>) -> usize {
    packing.map_or(tensor.row_bytes(), |packing| packing.bytes(tensor.format, tensor.cols()))
}

fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    let cols = values.len() / rows;
    (0..values.len()).map(|at| values[at % rows * cols + at / rows]).collect()
}
