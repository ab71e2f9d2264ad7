//! Products with a matrix: which kernel computes them, and what their input goes through first.

use std::ops::Range;

use super::driver::Address;
use super::fusion::{Access, Fusion};
use super::launch::{Shape, Struct, arguments, word};
use super::matvec::{MATVEC_ROWS, MAX_NORMS};
use super::product::{GROUP_BYTES, Input, Product, Weights, format_bits};
use super::{Api, Buffer, Bypass, Gpu};
use crate::{Activation, Device, Norm, Precision};

/// As in matmul.cuh, matmul_float.cu and matmul_exact.cu.
const THREADS: usize = 256;
const TILE: usize = 128;
const FLOAT_TOKEN_BYTES: usize = 128;
const EXACT_ROWS: usize = 64;
/// As in matmul.glsl.
const VULKAN_TILE_TOKENS: usize = 64;

/// The input of one or more products.
pub(super) struct Source<'a> {
    x: &'a Buffer,
    gates: Option<&'a Buffer>,
    input: Input,
    /// What `matmul` reads, once it has been made: for quantized weights, and for floats.
    prepared: [Option<Buffer>; 2],
}

impl<'a> Source<'a> {
    pub fn new(x: &'a Buffer) -> Self {
        Self { x, gates: None, input: Input::new(x), prepared: [None, None] }
    }
}

impl Gpu {
    fn rounds_for(&self, weights: &Weights) -> bool {
        self.cpu.precision.rounds_for(weights.format)
    }

    pub(super) fn uses_matvec(&self, weights: &Weights, tokens: usize) -> bool {
        let limits = self.card.limits();
        let fits = !self.rounds_for(weights) || weights.cols / 32 * GROUP_BYTES <= limits.matvec_bytes;
        let has_tiles = limits.api == Api::Vulkan || !self.card.bypasses(Bypass::TensorCores);
        fits && (tokens <= MATVEC_ROWS || !has_tiles)
    }

    pub(super) fn dense(&self, weights: &Weights, source: &mut Source) -> Buffer {
        let y = self.buffer(source.x.rows, weights.rows);
        let product = self.product(weights, source.input, &y);
        if self.uses_matvec(weights, y.rows) {
            self.matvec(product, source, &[&y]);
        } else {
            self.matmul(product, source, y.rows, 1);
        }
        y
    }

    pub(super) fn grouped(&self, weights: &Weights, x: &Buffer) -> Buffer {
        let groups = x.width / weights.cols;
        let one = Weights { rows: weights.rows / groups, ..*weights };
        let inputs = self.reshape(x.clone(), one.cols);
        let mut source = Source::new(&inputs);
        let y = self.buffer(inputs.rows, one.rows);
        let product =
            Product { groups: word(groups), group_bytes: word(one.bytes()), ..self.product(&one, source.input, &y) };
        if self.uses_matvec(&one, x.rows) {
            self.matvec(product, &source, &[&y]);
        } else {
            self.matmul(product, &mut source, x.rows, groups);
        }
        self.reshape(y, weights.rows)
    }

    /// `y` has a row for each choice.
    pub(super) fn of_experts(&self, weights: &Weights, source: &mut Source, choices: &Choices, y: &Buffer) {
        let product = Product {
            table: choices.table,
            biases: choices.biases,
            routed: choices.routed.address,
            members: choices.members.map_or(0, |members| members.address),
            outputs_per_input: word(y.rows / source.x.rows),
            first_expert: word(choices.experts.start),
            end_expert: word(choices.experts.end),
            max_members: choices.members.map_or(0, |members| word(members.width - 1)),
            ..self.product(weights, source.input, y)
        };
        match choices.members {
            // An expert gets a few blocks for its tokens, which loop if it is very popular.
            Some(members) => {
                let tokens = (members.width - 1).min(4 * y.rows / members.rows + 1);
                self.matmul(product, source, tokens, choices.experts.len());
            }
            None => self.matvec(product, source, &[y]),
        }
    }

    /// The kernels gate an input on its way to int8. One that is not rounded is gated in place.
    pub(super) fn gated<'a>(
        &self,
        weights: &Weights,
        x: &'a mut Buffer,
        gates: &'a Buffer,
        activation: Activation,
    ) -> Source<'a> {
        assert_eq!((x.rows, x.width), (gates.rows, gates.width));
        if !self.rounds_for(weights) {
            self.gate(x, gates, activation);
            return Source::new(x);
        }
        Source { gates: Some(gates), input: Input::new(x).with_gates(gates, activation), ..Source::new(x) }
    }

    /// Whether the kernel for this product can norm its input too.
    pub(super) fn can_norm(&self, weights: &Weights, x: &Buffer, norm: &Norm<Self>) -> bool {
        let fits = norm.size.is_multiple_of(4) && x.width / norm.size <= MAX_NORMS;
        fits && self.rounds_for(weights) && self.uses_matvec(weights, x.rows)
    }

    /// Where `can_norm` holds. The normed rows also go to `normed`.
    pub(super) fn dense_normed(
        &self,
        weights: &Weights,
        source: Source,
        norm: Norm<Self>,
        normed: Option<&Buffer>,
    ) -> Buffer {
        let y = self.buffer(source.x.rows, weights.rows);
        let mut input = source.input.with_norm(norm);
        input.normed = normed.map_or(0, |normed| normed.address);
        self.matvec(self.product(weights, input, &y), &source, &[&y, normed.unwrap_or(&y)]);
        y
    }

    /// Does the product if it has quantized weights and an input that is not to be rounded.
    fn did_exactly(&self, product: &Product) -> bool {
        let is_exact = self.cpu.precision == Precision::F32 && !product.format().is_float();
        if is_exact {
            let shape =
                Shape::new([product.outputs as usize, (product.rows as usize).div_ceil(EXACT_ROWS), 1], EXACT_ROWS);
            self.queue.launch(
                ("matmul_exact", "matmul"),
                shape,
                arguments![Struct(product)].with_constants(&format_bits(&[*product])),
            );
        }
        is_exact
    }

    fn matvec(&self, product: Product, source: &Source, writes: &[&Buffer]) {
        if self.did_exactly(&product) {
            return;
        }
        let access = Access { reads: &[source.x, source.gates.unwrap_or(source.x)], writes };
        if !self.queue.join(|fusion| fusion.add_product(product, access)) {
            self.queue.open(Fusion::of_product(product, access));
        }
    }

    fn matmul(&self, mut product: Product, source: &mut Source, tokens: usize, matrices: usize) {
        if self.did_exactly(&product) {
            return;
        }
        let format = product.format();
        let is_cooperative = self.card.rounds_products() && !format.is_float();
        let name = (format.name(), if is_cooperative { "matmul_cooperative" } else { "matmul" });
        let mut tile = TILE;
        let mut shared_bytes = 4 * product.grid_points as usize;
        let Source { x, input, prepared: [groups, factors], .. } = source;
        if !format.is_float() {
            product.prepared = groups.get_or_insert_with(|| self.quantize(x, input)).address;
        }
        if self.card.limits().api == Api::Vulkan {
            tile = VULKAN_TILE_TOKENS;
        } else if format.is_float() {
            // With two blocks on a multiprocessor, one loads while the other multiplies. Turing has too little shared
            // memory for two whole tiles.
            let own_bytes = self.card.kernel(name).shared_bytes;
            let fits = |tile: &usize| 2 * (own_bytes + tile * FLOAT_TOKEN_BYTES) <= self.card.limits().shared_bytes;
            tile = [TILE, 96, 64].into_iter().find(fits).unwrap_or(TILE);
            shared_bytes = tile * FLOAT_TOKEN_BYTES;
            product.prepared = factors.get_or_insert_with(|| self.half_range_factors(x)).address;
        }
        product.tile = word(tile);
        let blocks = [(product.rows as usize).div_ceil(TILE), tokens.div_ceil(tile), matrices];
        let arguments = arguments![Struct(&product)].with_constants(&format_bits(&[product]));
        self.queue.launch(name, Shape { blocks, threads: THREADS, shared_bytes }, arguments);
    }

    fn half_range_factors(&self, x: &Buffer) -> Buffer {
        let factors = self.buffer(x.rows, 1);
        let arguments = arguments![&factors, x, x.width];
        self.queue.launch(("rows", "half_range_factors"), Shape::new([x.rows, 1, 1], 32), arguments);
        factors
    }

    fn quantize(&self, x: &Buffer, input: &Input) -> Buffer {
        let groups = self.buffer(x.rows * x.width / 32, GROUP_BYTES / 4);
        let arguments = arguments![&groups, Struct(input), groups.rows];
        self.queue.launch(("rows", "quantize"), Shape::columns(1, 8 * groups.rows), arguments);
        groups
    }
}

/// Which tokens have chosen which experts, for a launch.
pub(super) struct Choices<'a> {
    pub table: Address,
    pub biases: Address,
    pub routed: &'a Buffer,
    /// From `list_members`. With these, the experts are computed in tiles.
    pub members: Option<&'a Buffer>,
    pub experts: Range<usize>,
}
