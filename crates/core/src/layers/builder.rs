//! How layers ask for their settings, tensors, caches and rope.

use std::cell::RefCell;
use std::collections::BTreeSet;

use strata_kernels::check::Operation;
use strata_kernels::{BlockKind, CacheId, CacheLayout, CacheSpec, KvType};

use super::rope::{RopeId, RopeSpec};
use super::{Manifest, MatrixId, RmsNorm, TableId, VectorId};
use crate::store::{Error, Header, Metadata, Setting, Tensor, Value, tensor_name};

const MAX_SIZE: usize = 1 << 20;

pub struct Builder<'a> {
    header: &'a Header,
    /// What the keys of the settings start with.
    architecture: &'a str,
    /// The layer that is being built.
    pub layer: Option<usize>,
    /// That layer is the one for multi-token prediction.
    pub is_mtp: bool,
    pub hidden: usize,
    pub manifest: Manifest,
    pub layout: CacheLayout,
    pub ropes: Vec<RopeSpec>,
    shared_cache: Option<CacheId>,
    used: BTreeSet<String>,
    read_keys: RefCell<BTreeSet<String>>,
}

impl<'a> Builder<'a> {
    pub fn new(header: &'a Header, architecture: &'a str, kv_type: KvType) -> Result<Self, Error> {
        let mut builder = Self {
            header,
            architecture,
            layer: None,
            is_mtp: false,
            hidden: 0,
            manifest: Manifest::default(),
            layout: CacheLayout::new(kv_type),
            ropes: Vec::new(),
            shared_cache: None,
            used: BTreeSet::new(),
            read_keys: RefCell::default(),
        };
        builder.hidden = builder.size("embedding_length")?;
        Ok(builder)
    }

    pub fn get<T: Setting<'a>>(&self, key: &str) -> Result<Option<T>, Error> {
        self.header.metadata.get(&self.read(key))
    }

    pub fn require<T: Setting<'a>>(&self, key: &str) -> Result<T, Error> {
        self.header.metadata.require(&self.read(key))
    }

    /// Notes that a setting was asked for, and gives its whole key.
    fn read(&self, key: &str) -> String {
        self.read_keys.borrow_mut().insert(key.into());
        format!("{}.{key}", self.architecture)
    }

    /// For settings that converters write, and that mean nothing to the family.
    pub fn ignore(&self, keys: &[&str]) {
        for key in keys {
            self.read(key);
        }
    }

    pub fn metadata(&self) -> &'a Metadata {
        &self.header.metadata
    }

    /// The family's settings that nothing asked for, each with its whole key and with the part after the family's name.
    pub fn unread(&self) -> Vec<(&'a str, &'a str, &'a Value)> {
        let mut unread = Vec::new();
        for (whole_key, value) in self.metadata().starting_with(self.architecture) {
            let key = whole_key[self.architecture.len()..].strip_prefix('.');
            unread.extend(key.filter(|&key| !self.read_keys.borrow().contains(key)).map(|key| (whole_key, key, value)));
        }
        unread
    }

    pub fn size(&self, key: &str) -> Result<usize, Error> {
        self.size_where(key, "between 1 and a million", |_| true)
    }

    pub fn multiple_of(&self, key: &str, step: usize) -> Result<usize, Error> {
        self.size_where(key, &format!("a multiple of {step} for Strata to run it"), |size| size.is_multiple_of(step))
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize, Error> {
        if self.of_layer::<usize>(key)?.is_some() { self.size(key) } else { Ok(default) }
    }

    pub fn size_where(&self, key: &str, expected: &str, holds: impl Fn(usize) -> bool) -> Result<usize, Error> {
        let size = match self.of_layer(key)? {
            Some(size) => size,
            None => self.require(key)?,
        };
        if (1..=MAX_SIZE).contains(&size) && holds(size) { Ok(size) } else { Err(self.invalid(key, size, expected)) }
    }

    pub fn invalid(&self, key: &str, found: impl std::fmt::Debug, expected: &str) -> Error {
        let key = format!("{}.{key}", self.architecture);
        Error::Setting { key, found: format!("{found:?}"), expected: expected.into() }
    }

    /// The current layer's entry in a setting that has one for each layer.
    pub fn of_layer<T: Setting<'a> + Copy>(&self, key: &str) -> Result<Option<T>, Error> {
        match self.get::<Vec<T>>(key) {
            Ok(list) => Ok(list.zip(self.layer).and_then(|(list, layer)| list.get(layer).copied())),
            // One value stands for every layer.
            Err(_) => self.get(key),
        }
    }

    /// Lets a layer ask for tensors that belong to the whole model.
    pub fn outside_layer<T>(&mut self, ask: impl FnOnce(&mut Self) -> T) -> T {
        let layer = self.layer.take();
        let result = ask(self);
        self.layer = layer;
        result
    }

    pub fn find(&self, stem: &str) -> Option<&'a Tensor> {
        self.header.tensors.get(&tensor_name(self.layer, stem))
    }

    /// A missing tensor is noted in the manifest, and stood in for by one without data.
    pub fn tensor(&mut self, stem: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let name = tensor_name(self.layer, stem);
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

    /// Matrices with one input, each with its rows, which some converters store as the one tensor `fused`.
    pub fn parts(&mut self, fused: &str, parts: &[(&str, usize)], cols: usize) -> Result<Vec<Tensor>, Error> {
        if self.find(fused).is_none() {
            return parts.iter().map(|&(stem, rows)| self.tensor(stem, &[rows, cols])).collect();
        }
        let all = self.tensor(fused, &[parts.iter().map(|(_, rows)| rows).sum(), cols])?;
        let mut tensors = Vec::new();
        let mut start = 0;
        for (_, rows) in parts {
            tensors.push(all.select(std::iter::once(start..start + rows)));
            start += rows;
        }
        Ok(tensors)
    }

    /// As [`Builder::parts`], for two.
    pub fn matrices(&mut self, fused: &str, parts: [(&str, usize); 2], cols: usize) -> Result<[MatrixId; 2], Error> {
        let tensors = self.parts(fused, &parts, cols)?;
        Ok([0, 1].map(|place| self.add_matrix(tensors[place].clone())))
    }

    pub fn vector(&mut self, stem: &str, shape: &[usize]) -> Result<VectorId, Error> {
        self.tensor(stem, shape).map(|tensor| self.add_vector(tensor))
    }

    /// Loaded row after row.
    pub fn flat_vector(&mut self, stem: &str, shape: &[usize]) -> Result<VectorId, Error> {
        let mut tensor = self.tensor(stem, shape)?;
        tensor.shape = vec![shape.iter().product()];
        Ok(self.add_vector(tensor))
    }

    pub fn table(&mut self, stem: &str, rows: usize, cols: usize) -> Result<TableId, Error> {
        let tensor = self.tensor(stem, &[rows, cols])?;
        self.manifest.tables.push(tensor);
        Ok(TableId(self.manifest.tables.len() - 1))
    }

    /// A norm with weights for `groups` times `size` values.
    pub fn rms_norm(&mut self, stem: &str, size: usize, groups: usize) -> Result<RmsNorm, Error> {
        let epsilon = self.require("attention.layer_norm_rms_epsilon")?;
        Ok(RmsNorm { weights: self.vector(stem, &[groups * size])?, size, epsilon })
    }

    pub fn unweighted_norm(&mut self, size: usize) -> Result<RmsNorm, Error> {
        let epsilon = self.require("attention.layer_norm_rms_epsilon")?;
        Ok(RmsNorm { weights: self.add_vector(Tensor::computed(&vec![1.0; size])), size, epsilon })
    }

    /// `tensor` is so many matrices on top of each other, each with an input of its own.
    pub fn add_grouped(&mut self, tensor: Tensor, groups: usize) -> MatrixId {
        self.uses(Operation::GroupedLinear {
            format: tensor.format,
            rows: tensor.rows() / groups,
            cols: tensor.cols(),
            groups,
        });
        self.add_matrix(tensor)
    }

    /// Reserves room in each sequence's pages or state.
    pub fn cache(&mut self, spec: CacheSpec) -> CacheId {
        self.manifest.caches.push(spec);
        self.layout.add_to(if self.is_mtp { BlockKind::MtpPage } else { BlockKind::Page }, spec)
    }

    /// One that every layer uses in turn, because no later pass reads it.
    pub fn shared_cache(&mut self, spec: CacheSpec) -> CacheId {
        *self.shared_cache.get_or_insert_with(|| self.layout.add(spec))
    }

    /// Layers with equal specs share their angles.
    pub fn rope(&mut self, spec: RopeSpec) -> RopeId {
        if let Some(known) = self.ropes.iter().position(|other| *other == spec) {
            return RopeId(known);
        }
        self.ropes.push(spec);
        RopeId(self.ropes.len() - 1)
    }

    /// Has a GPU checked in this operation before it runs the model.
    pub fn uses(&mut self, operation: Operation) {
        self.manifest.operations.push(operation);
    }

    /// Declares the floats that a part of a layer holds in its buffers for each token.
    pub fn scratch(&mut self, floats: usize) {
        self.manifest.scratch_floats = self.manifest.scratch_floats.max(floats);
    }

    /// A tensor of the first `layers` layers that nothing asked for. Ignoring it would change the answer.
    pub fn leftover(&self, layers: usize) -> Option<&'a String> {
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        self.header.tensors.keys().find(|name| !self.used.contains(*name) && layer(name).is_none_or(|n| n < layers))
    }
}
