//! How layers ask for their settings and tensors.

use std::collections::BTreeSet;

use strata_kernels::check::Operation;
use strata_kernels::{KvType, Layout};

use crate::store::{Error, Header, Setting, Tensor};

const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct MatrixId(pub usize);
#[derive(Clone, Copy)]
pub struct VectorId(pub usize);
#[derive(Clone, Copy)]
pub struct TableId(pub usize);

/// An RMS norm of each `size` values.
#[derive(Clone, Copy)]
pub struct Norm {
    pub weights: VectorId,
    pub size: usize,
    pub epsilon: f32,
}

/// Gate, up and down, each with `count` matrices on top of each other.
pub struct ExpertTensors {
    pub count: usize,
    pub used: usize,
    pub stacks: [Tensor; 3],
}

impl ExpertTensors {
    pub fn bytes(&self) -> usize {
        self.stacks.iter().map(Tensor::bytes).sum()
    }

    /// Of one expert.
    pub fn matrix_bytes(&self) -> [usize; 3] {
        self.stacks.each_ref().map(|stack| stack.bytes() / self.count)
    }
}

impl Manifest {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let experts = self.experts.iter().flat_map(|layer| &layer.stacks);
        self.matrices.iter().chain(&self.vectors).chain(&self.tables).chain(experts)
    }
}

/// Everything that a backend must load. Layers refer to it by index.
#[derive(Default)]
pub struct Manifest {
    pub matrices: Vec<Tensor>,
    /// Loaded as f32, column after column.
    pub vectors: Vec<Tensor>,
    pub experts: Vec<ExpertTensors>,
    /// Rows that the host looks up.
    pub tables: Vec<Tensor>,
    /// What the layers ask of a device beside products and plain operations on rows. A GPU is checked in these.
    pub operations: Vec<Operation>,
    /// Names and shapes that were asked for in vain.
    pub missing: Vec<(String, Vec<usize>)>,
    /// At least as many floats as any one part of a layer has in its buffers, for each token.
    pub scratch_floats: usize,
    /// The most tokens that sparse attention reads.
    pub attended_tokens: Option<usize>,
}

pub struct Wiring<'a> {
    pub header: &'a Header,
    architecture: &'a str,
    /// The layer that is being wired.
    pub layer: Option<usize>,
    /// That layer drafts tokens, and so has attention.
    pub is_drafting: bool,
    pub hidden: usize,
    pub manifest: Manifest,
    pub layout: Layout,
    used: BTreeSet<String>,
}

impl<'a> Wiring<'a> {
    pub fn new(header: &'a Header, architecture: &'a str) -> Result<Self, Error> {
        let layout =
            Layout { kv: KvType::F16, attention_layers: 0, kv_heads: 0, head_dim: 0, index_dim: 0, state_floats: 0 };
        let (manifest, used) = Default::default();
        let wiring = Self { header, architecture, layer: None, is_drafting: false, hidden: 0, manifest, layout, used };
        Ok(Self { hidden: wiring.size("embedding_length")?, ..wiring })
    }

    pub fn get<T: Setting<'a>>(&self, key: &str) -> Result<Option<T>, Error> {
        self.header.metadata.get(&format!("{}.{key}", self.architecture))
    }

    pub fn require<T: Setting<'a>>(&self, key: &str) -> Result<T, Error> {
        self.header.metadata.require(&format!("{}.{key}", self.architecture))
    }

    pub fn size(&self, key: &str) -> Result<usize, Error> {
        self.size_where(key, "between 1 and a million", |_| true)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize, Error> {
        self.get::<usize>(key)?.map_or(Ok(default), |_| self.size(key))
    }

    pub fn size_where(&self, key: &str, expected: &str, holds: impl Fn(usize) -> bool) -> Result<usize, Error> {
        let size = self.require(key)?;
        if (1..=MAX_SIZE).contains(&size) && holds(size) { Ok(size) } else { Err(self.wrong(key, size, expected)) }
    }

    pub fn wrong(&self, key: &str, found: impl std::fmt::Debug, expected: &str) -> Error {
        let key = format!("{}.{key}", self.architecture);
        Error::Setting { key, found: format!("{found:?}"), expected: expected.into() }
    }

    /// The current layer's entry in a setting that has one for each layer.
    pub fn of_layer<T: Setting<'a> + Copy>(&self, key: &str) -> Result<Option<T>, Error> {
        let list = self.get::<Vec<T>>(key).or_else(|_| self.require(key).map(|all| Some(vec![all; 1 << 10])))?;
        Ok(list.zip(self.layer).and_then(|(list, layer)| list.get(layer).copied()))
    }

    fn full_name(&self, stem: &str) -> String {
        let ending = if stem == "ssm_a" || stem.ends_with(".bias") { "" } else { ".weight" };
        match self.layer.filter(|_| stem != "per_layer_token_embd") {
            Some(layer) => format!("blk.{layer}.{stem}{ending}"),
            None => format!("{stem}{ending}"),
        }
    }

    pub fn find(&self, stem: &str) -> Option<&'a Tensor> {
        self.header.tensors.get(&self.full_name(stem))
    }

    /// A missing tensor is noted in the manifest, and stood in for by one without data.
    pub fn tensor(&mut self, stem: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let name = self.full_name(stem);
        let Some(tensor) = self.find(stem) else {
            if shape.iter().try_fold(1u64 << 20, |product, &size| product.checked_mul(size as u64)).is_none() {
                return Err(Error::Shape { name, found: Vec::new(), expected: shape.into() });
            }
            self.manifest.missing.push((name, shape.into()));
            return Ok(Tensor::absent(shape));
        };
        let sizes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        if sizes(&tensor.shape) != sizes(shape) || !shape[shape.len() - 1].is_multiple_of(tensor.format.block().0) {
            return Err(Error::Shape { name, found: tensor.shape.clone(), expected: shape.into() });
        }
        self.used.insert(name);
        let mut tensor = tensor.clone();
        tensor.shape = shape.into();
        Ok(tensor)
    }

    pub fn add_matrix(&mut self, tensor: Tensor) -> MatrixId {
        self.manifest.matrices.push(tensor);
        MatrixId(self.manifest.matrices.len() - 1)
    }

    pub fn add_vector(&mut self, tensor: Tensor) -> VectorId {
        self.manifest.vectors.push(tensor);
        VectorId(self.manifest.vectors.len() - 1)
    }

    pub fn matrix(&mut self, stem: &str, rows: usize, cols: usize) -> Result<MatrixId, Error> {
        self.tensor(stem, &[rows, cols]).map(|tensor| self.add_matrix(tensor))
    }

    /// Two matrices with one input, which some converters store as the one tensor `fused`.
    pub fn matrices(&mut self, fused: &str, parts: [(&str, usize); 2], cols: usize) -> Result<[MatrixId; 2], Error> {
        let [(first, split), (second, rest)] = parts;
        if self.find(fused).is_none() {
            return Ok([self.matrix(first, split, cols)?, self.matrix(second, rest, cols)?]);
        }
        let both = self.tensor(fused, &[split + rest, cols])?;
        Ok([0..split, split..split + rest].map(|rows| self.add_matrix(both.select([rows]))))
    }

    pub fn vector(&mut self, stem: &str, shape: &[usize]) -> Result<VectorId, Error> {
        self.tensor(stem, shape).map(|tensor| self.add_vector(tensor))
    }

    pub fn table(&mut self, stem: &str, rows: usize, cols: usize) -> Result<TableId, Error> {
        let tensor = self.tensor(stem, &[rows, cols])?;
        self.manifest.tables.push(tensor);
        Ok(TableId(self.manifest.tables.len() - 1))
    }

    /// A norm with weights for `groups` times `size` values.
    pub fn norm(&mut self, stem: &str, size: usize, groups: usize) -> Result<Norm, Error> {
        let epsilon = self.require("attention.layer_norm_rms_epsilon")?;
        Ok(Norm { weights: self.vector(stem, &[groups * size])?, size, epsilon })
    }

    /// Reserves room in each sequence's recurrent state, and returns its offset.
    pub fn state(&mut self, floats: usize) -> usize {
        let offset = self.layout.state_floats;
        self.layout.state_floats = offset.saturating_add(floats.next_multiple_of(16));
        offset
    }

    pub fn uses(&mut self, operation: Operation) {
        self.manifest.operations.push(operation);
    }

    pub fn scratch(&mut self, floats: usize) {
        self.manifest.scratch_floats = self.manifest.scratch_floats.max(floats);
    }

    /// A tensor of the first `layers` layers that nothing asked for. Ignoring it would change the answer.
    pub fn leftover(&self, layers: usize) -> Option<&'a String> {
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        self.header.tensors.keys().find(|name| !self.used.contains(*name) && layer(name).is_none_or(|n| n < layers))
    }
}
