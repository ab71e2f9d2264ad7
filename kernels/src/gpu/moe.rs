//! A layer's experts on both processors at once: the GPU computes those in VRAM, and the CPU the others.

use std::ops::Range;

use super::driver::{Address, Fence};
use super::launch::{Shape, arguments};
use super::matmul::Product;
use super::memory::Pinned;
use super::{Buffer, ExpertSlots, Gpu};
use crate::cpu::Rows;
use crate::{DeviceError, RoutedExpert, Routing};

/// The most rows for which the CPU computes missing experts. A longer pass must stream them.
pub const SHARED_ROWS: usize = 256;
/// A lane of a warp keeps each of a token's experts.
const MAX_TOP_K: usize = 32;

const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

pub struct Moe {
    pub slots: ExpertSlots,
    top_k: usize,
    /// `[layer][SHARED_ROWS][top_k]`: the routing of the latest pass, or of its last rows.
    log: Pinned,
    /// The layer's input for the CPU, and the CPU's sums for the GPU.
    inputs: Pinned,
    sums: Pinned,
}

impl Moe {
    pub fn new(gpu: &Gpu, slots: ExpertSlots, top_k: usize) -> Result<Self, DeviceError> {
        if top_k > MAX_TOP_K {
            return Err(DeviceError(format!("the GPU kernels route to at most {MAX_TOP_K} experts, not {top_k}")));
        }
        let row_bytes = slots.shapes.first().map_or(0, |shapes| 4 * shapes[GATE].cols);
        Ok(Self {
            log: Pinned::new(&gpu.card, slots.shapes.len() * SHARED_ROWS * top_k * size_of::<RoutedExpert>())?,
            inputs: Pinned::new(&gpu.card, SHARED_ROWS * row_bytes)?,
            sums: Pinned::new(&gpu.card, SHARED_ROWS * row_bytes)?,
            slots,
            top_k,
        })
    }

    /// What a layer chose in a finished pass of this many rows, or in the last [`SHARED_ROWS`] of them.
    pub fn routed(&self, layer: usize, rows: usize) -> &[RoutedExpert] {
        &self.log.values()[layer * SHARED_ROWS * self.top_k..][..rows.min(SHARED_ROWS) * self.top_k]
    }

    /// The weighted sum of each row's experts. What `overlap` queues runs while the CPU computes its share.
    pub fn forward(
        &mut self,
        gpu: &Gpu,
        layer: usize,
        routing: Routing,
        [x, logits]: [&Buffer; 2],
        overlap: &mut dyn FnMut(),
    ) -> Buffer {
        let held = self.slots.held(layer);
        let needs_cpu = held < self.slots.count && !self.slots.streaming;
        assert!(routing.top_k == self.top_k && logits.width == self.slots.count);
        assert!(x.width == self.slots.shapes[layer][GATE].cols && (x.rows <= SHARED_ROWS || !needs_cpu));

        let routed = self.route(gpu, layer, routing, [x, logits], needs_cpu);
        let logged = needs_cpu.then(|| gpu.queue.flush().fence());
        let outputs = gpu.buffer(routed.rows, x.width);
        if held > 0 || self.slots.streaming {
            self.run_on_gpu(gpu, layer, x, &routed, &outputs);
        }
        overlap();

        let sum = gpu.buffer(x.rows, x.width);
        let mut from_cpu = 0;
        if let Some(logged) = logged {
            self.run_on_cpu(gpu, layer, x, logged);
            from_cpu = self.sums.address();
        }
        let table = self.slots.table(layer, GATE);
        let arguments = arguments![&sum, &outputs, from_cpu, &routed, table, sum.width, self.top_k];
        gpu.queue.launch(("routing", "sum_experts"), Shape::columns(sum.rows, sum.width), arguments);
        sum
    }

    /// A row for each of each token's experts. With `share_x` the host gets a copy of `x`.
    fn route(&self, gpu: &Gpu, layer: usize, routing: Routing, [x, logits]: [&Buffer; 2], share_x: bool) -> Buffer {
        let Routing { top_k, normalize } = routing;
        let routed = gpu.buffer(x.rows * top_k, size_of::<RoutedExpert>() / 4);
        let log = self.log.address() + (layer * SHARED_ROWS * top_k * size_of::<RoutedExpert>()) as Address;
        let inputs = if share_x { self.inputs.address() } else { 0 };
        let unlogged = x.rows.saturating_sub(SHARED_ROWS);
        let arguments = arguments![&routed, log, inputs, x, logits, x.width, logits.width, top_k, normalize, unlogged];
        gpu.queue.launch(("routing", "route"), Shape::new([x.rows, 1, 1], 256), arguments);
        routed
    }

    fn run_on_gpu(&mut self, gpu: &Gpu, layer: usize, x: &Buffer, routed: &Buffer, outputs: &Buffer) {
        let count = self.slots.count;
        let shapes = self.slots.shapes[layer];
        let tables = [GATE, UP, DOWN].map(|matrix| self.slots.table(layer, matrix));
        let mut members = None;
        if !shapes.iter().all(|shape| gpu.uses_matvec(shape.format, shape.cols, x.rows)) {
            let members = members.insert(gpu.buffer(count, 1 + x.rows));
            let arguments = arguments![&*members, routed, routed.rows, x.rows];
            gpu.queue.launch(("routing", "list_members"), Shape::new([count, 1, 1], 256), arguments);
        }
        let both = gpu.buffer(2 * routed.rows, shapes[GATE].rows);
        let gates = both.address;
        let ups = both.address + both.bytes() as Address / 2;
        let work = |experts: Range<usize>| {
            let product = |matrix: usize, y| Product {
                weights: 0,
                table: tables[matrix],
                routed: routed.address,
                members: members.as_ref().map_or(0, |members| members.address),
                x: x.address,
                y,
                rows: shapes[matrix].rows,
                cols: shapes[matrix].cols,
                outputs: routed.rows,
                outputs_per_input: self.top_k,
                experts: count,
                first_expert: experts.start,
                launched_experts: experts.len(),
                planes: 1,
                max_members: x.rows,
            };
            if shapes[GATE].format == shapes[UP].format {
                gpu.multiply(shapes[GATE].format, Product { planes: 2, ..product(GATE, gates) });
            } else {
                gpu.multiply(shapes[GATE].format, product(GATE, gates));
                gpu.multiply(shapes[UP].format, product(UP, ups));
            }
            // This also scrambles the rows of other experts, which are either spent or not yet written.
            let width = self.top_k * both.width;
            let arguments = arguments![ups, gates, width, width, true];
            gpu.queue.launch(("rows", "gate"), Shape::columns(x.rows, width), arguments);
            let down = Product { x: ups, outputs_per_input: 1, ..product(DOWN, outputs.address) };
            gpu.multiply(shapes[DOWN].format, down);
        };
        if self.slots.streaming {
            self.slots.stream_layer(&gpu.queue, layer, work);
        } else {
            work(0..count);
        }
    }

    /// Once `logged` has passed, the host has the routing and its copy of `x`.
    fn run_on_cpu(&mut self, gpu: &Gpu, layer: usize, x: &Buffer, logged: Fence) {
        gpu.queue.wait(|| gpu.card.driver.wait(logged));
        let routed = self.routed(layer, x.rows);
        if routed.iter().any(|routed| routed.expert as usize >= self.slots.count) {
            gpu.card.fail("the GPU chose an expert that does not exist".into());
        }
        if gpu.card.fault().is_err() {
            return;
        }
        let values = x.rows * x.width;
        let mut inputs = Rows::new(x.rows, x.width);
        inputs.values_mut().copy_from_slice(&self.inputs.values()[..values]);
        let sums = gpu.cpu.mix_experts(&*self.slots.source, layer, &inputs, routed, &|id| !self.slots.holds(id));
        self.sums.values_mut()[..values].copy_from_slice(sums.values());
    }
}
