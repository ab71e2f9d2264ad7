//! A layer's experts on both processors at once: the GPU computes those in VRAM, and the CPU the others.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::driver::Address;
use super::fusion::{Access, ExpertSum, Fusion};
use super::launch::{Shape, arguments, word};
use super::matmul::{Choices, Source};
use super::memory::Pinned;
use super::step::Step;
use super::{Buffer, ExpertSlots, Gpu, Missing};
use crate::cpu::Rows;
use crate::{Activation, ChoiceBias, DeviceError, Expert, ExpertId, RoutedExpert, Router, Routing};

/// The most rows of a pass that borrows no VRAM, and so leaves all missing experts to the CPU.
pub const SHARED_ROWS: usize = 128;
/// The most for [`Missing::Split`]. More rows use nearly every expert, and often.
pub const SPLIT_ROWS: usize = 1024;
/// A lane of a warp keeps each of a token's experts, and each group of experts.
const MAX_TOP_K: usize = 32;
const MAX_GROUPS: usize = 32;
/// In the time of an expert's upload, the CPU is taken to read one and multiply it with this many tokens.
const TOKENS_PER_UPLOAD: usize = 6;

const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// What a layer's experts have beside their matrices. It stays in VRAM, among the dense weights.
struct Layer {
    activation: Activation,
    /// For gate, up and down: null, or `[expert][row]`.
    biases: [Address; 3],
}

impl Layer {
    fn load(gpu: &Gpu, experts: &[&Expert]) -> Result<Self, DeviceError> {
        let mut biases = [0; 3];
        for (matrix, address) in biases.iter_mut().enumerate() {
            let mut all = Vec::<f32>::new();
            for biases in experts.iter().filter_map(|expert| expert.biases.as_ref()) {
                all.extend(&biases[matrix]);
            }
            if !all.is_empty() {
                *address = gpu.store(bytemuck::cast_slice(&all))?;
            }
        }
        Ok(Self { activation: experts[0].activation, biases })
    }
}

pub struct Moe {
    pub slots: ExpertSlots,
    layers: Vec<Layer>,
    top_k: usize,
    /// `[layer][SPLIT_ROWS][top_k]`: the routing of the latest pass, or of its last rows.
    log: Pinned,
    /// The layer's input for the CPU, a signal for each row that has arrived, and the CPU's sums for the GPU.
    inputs: Pinned,
    signals: Pinned,
    sums: Pinned,
}

impl Moe {
    pub fn new(gpu: &Gpu, slots: ExpertSlots, top_k: usize) -> Result<Self, DeviceError> {
        if top_k > MAX_TOP_K {
            return Err(DeviceError(format!("the GPU kernels route to at most {MAX_TOP_K} experts, not {top_k}")));
        }
        let mut layers = Vec::new();
        for layer in 0..slots.shapes.len() {
            let experts =
                Vec::from_iter((0..slots.count).map(|index| slots.source.describe(ExpertId { layer, index })));
            layers.push(Layer::load(gpu, &experts)?);
        }
        let row_bytes = slots.shapes.first().map_or(0, |shapes| 4 * shapes[GATE].cols);
        Ok(Self {
            log: Pinned::new(&gpu.card, slots.shapes.len() * SPLIT_ROWS * top_k * size_of::<RoutedExpert>())?,
            inputs: Pinned::new(&gpu.card, SPLIT_ROWS * row_bytes)?,
            signals: Pinned::new(&gpu.card, SPLIT_ROWS * 4)?,
            sums: Pinned::new(&gpu.card, SPLIT_ROWS * row_bytes)?,
            slots,
            layers,
            top_k,
        })
    }

    /// What a layer chose in a finished pass of this many rows, or in the last [`SPLIT_ROWS`] of them.
    pub fn routed(&self, layer: usize, rows: usize) -> &[RoutedExpert] {
        &self.log.values()[layer * SPLIT_ROWS * self.top_k..][..rows.min(SPLIT_ROWS) * self.top_k]
    }

    /// The weighted sum of each row's experts, and of what `shared` gives. That runs while the CPU computes its share.
    pub fn forward(
        &mut self,
        gpu: &Gpu,
        layer: usize,
        routing: Routing,
        x: &Buffer,
        router: &Router<Gpu>,
        shared: &mut dyn FnMut() -> Option<Buffer>,
    ) -> Buffer {
        let held = self.slots.held(layer);
        let missing = match self.slots.missing {
            Missing::Split if held == self.slots.count => Missing::OnCpu,
            missing => missing,
        };
        let needs_cpu = held < self.slots.count && !matches!(missing, Missing::Streamed { .. });
        assert!(routing.top_k == self.top_k && router.logits.width == self.slots.count);
        assert!(x.width == self.slots.shapes[layer][GATE].cols && (x.rows <= SPLIT_ROWS || !needs_cpu));

        let routed = self.route(gpu, layer, routing, x, router, needs_cpu);
        let shared = shared();
        let outputs = gpu.buffer(routed.rows, x.width);
        if missing == Missing::Split {
            self.split(gpu, layer, x);
        }
        if held > 0 || missing != Missing::OnCpu {
            self.run_on_gpu(gpu, layer, missing, [x, &routed], &outputs);
        }
        if missing == Missing::OnCpu && needs_cpu && self.wait_for_routing(gpu, layer, x.rows) {
            self.run_on_cpu(gpu, layer, x, &[]);
        }

        let y = gpu.buffer(x.rows, x.width);
        let sum = ExpertSum {
            y: y.address,
            outputs: outputs.address,
            from_host: if needs_cpu { self.sums.address() } else { 0 },
            shared: shared.as_ref().map_or(0, |shared| shared.address),
            routed: routed.address,
            table: self.slots.table(layer, GATE),
            step: Step::default(),
            width: word(y.width),
            top_k: word(self.top_k),
        };
        let reads = &[&outputs, &routed, shared.as_ref().unwrap_or(&outputs)];
        gpu.queue.open(Fusion::of_sum(sum, y.rows, Access { reads, writes: &[&y] }));
        y
    }

    /// A row for each of each token's experts.
    fn route(
        &self,
        gpu: &Gpu,
        layer: usize,
        routing: Routing,
        x: &Buffer,
        router: &Router<Gpu>,
        needs_cpu: bool,
    ) -> Buffer {
        let Routing { top_k, scoring, normalize, scale, groups, used_groups } = routing;
        if groups > MAX_GROUPS {
            gpu.card.fail(format!("the GPU kernels take at most {MAX_GROUPS} groups of experts, not {groups}"));
        }
        let (biases, bias_stride) = match router.bias {
            Some(ChoiceBias::AllRows(bias)) => (bias.address, 0),
            Some(ChoiceBias::EachRow(biases)) => (biases.address, biases.width),
            None => (0, 0),
        };
        let routed = gpu.buffer(x.rows * top_k, size_of::<RoutedExpert>() / 4);
        let log = self.log.address() + (layer * SPLIT_ROWS * top_k * size_of::<RoutedExpert>()) as Address;
        let mut signals = 0;
        if needs_cpu {
            signals = self.signals.address();
            for signal in &self.signals.signals()[..x.rows] {
                signal.store(0, Release);
            }
        }
        let unlogged = x.rows.saturating_sub(SPLIT_ROWS);
        // `Route` in routing.cuh.
        let arguments = arguments![
            router.logits,
            x,
            biases,
            router.scales.map_or(0, |scales| scales.address),
            &routed,
            log,
            self.inputs.address(),
            signals,
            x.width,
            router.logits.width,
            top_k,
            normalize,
            unlogged,
            bias_stride,
            groups,
            used_groups,
            scoring as usize,
            scale,
        ];
        gpu.queue.launch(
            ("routing", "route"),
            Shape::new([x.rows, 1, 1], 256),
            arguments.with_constants(&[router.logits.width]),
        );
        if needs_cpu {
            gpu.queue.expect_signal();
        }
        routed
    }

    /// Then the host has the routing and its copy of the input. False after a fault.
    fn wait_for_routing(&self, gpu: &Gpu, layer: usize, rows: usize) -> bool {
        let has_signalled = || self.signals.signals()[..rows].iter().all(|signal| signal.load(Acquire) == 1);
        gpu.queue.wait_for_signal(has_signalled);
        if !has_signalled() || self.routed(layer, rows).iter().any(|routed| routed.expert as usize >= self.slots.count)
        {
            gpu.card.fail("the GPU has not chosen experts for every token".into());
        }
        gpu.card.fault().is_ok()
    }

    fn split(&mut self, gpu: &Gpu, layer: usize, x: &Buffer) {
        if !self.wait_for_routing(gpu, layer, x.rows) {
            return;
        }
        let mut tokens = vec![0; self.slots.count];
        for routed in self.routed(layer, x.rows) {
            tokens[routed.expert as usize] += 1;
        }
        let uploaded = worth_uploading(self.slots.lacking(layer), &tokens);
        self.slots.fill_buffers(&uploaded);
        self.slots.send_table(&gpu.queue, layer..layer + 1, &uploaded);
        gpu.queue.flush();
        self.run_on_cpu(gpu, layer, x, &uploaded);
    }

    fn run_on_gpu(&mut self, gpu: &Gpu, layer: usize, missing: Missing, [x, routed]: [&Buffer; 2], outputs: &Buffer) {
        let count = self.slots.count;
        let shapes = self.slots.shapes[layer];
        let tables = [GATE, UP, DOWN].map(|matrix| self.slots.table(layer, matrix));
        let mut members = None;
        if !shapes.iter().all(|shape| gpu.uses_matvec(shape, x.rows)) {
            let members = members.insert(gpu.buffer(count, 1 + x.rows));
            let arguments = arguments![&*members, routed, routed.rows, x.rows];
            gpu.queue.launch(("routing", "list_members"), Shape::new([count, 1, 1], 256), arguments);
        }
        let Layer { activation, biases } = self.layers[layer];
        let has_gate = shapes[GATE].rows > 0;
        let gates = gpu.buffer(routed.rows, shapes[UP].rows);
        let mut ups = if has_gate { gpu.buffer(routed.rows, shapes[UP].rows) } else { gates.clone() };
        let mut source = Source::new(x);
        let mut work = |experts: Range<usize>| {
            let members = members.as_ref();
            let choices = |matrix: usize| Choices {
                table: tables[matrix],
                biases: biases[matrix],
                routed,
                members,
                experts: experts.clone(),
            };
            if has_gate {
                gpu.of_experts(&shapes[GATE], &mut source, &choices(GATE), &gates);
            }
            gpu.of_experts(&shapes[UP], &mut source, &choices(UP), &ups);
            // This may scramble the rows of other experts, which are either spent or not yet written.
            let mut hidden = gpu.gated(&shapes[DOWN], &mut ups, &gates, activation);
            gpu.of_experts(&shapes[DOWN], &mut hidden, &choices(DOWN), outputs);
        };
        if missing == Missing::OnCpu {
            work(0..count);
        } else {
            self.slots.stream_layer(&gpu.queue, layer, work);
        }
    }

    /// Those that are neither cached nor among the `uploaded`, which are in order.
    fn run_on_cpu(&mut self, gpu: &Gpu, layer: usize, x: &Buffer, uploaded: &[ExpertId]) {
        let values = x.rows * x.width;
        let inputs = Rows::copied(&self.inputs.values()[..values], x.width);
        let is_left =
            |id: ExpertId| !self.slots.holds(id) && uploaded.binary_search_by_key(&id.index, |id| id.index).is_err();
        let sums = gpu.cpu.mix_experts(&*self.slots.source, layer, &inputs, self.routed(layer, x.rows), &is_left);
        self.sums.values_mut()[..values].copy_from_slice(sums.values());
    }
}

/// The most popular of these experts, as many as take the time that the CPU needs for the rest. They stay in order.
fn worth_uploading(mut experts: Vec<ExpertId>, tokens: &[usize]) -> Vec<ExpertId> {
    experts.retain(|expert| tokens[expert.index] > 0);
    experts.sort_by_key(|expert| std::cmp::Reverse(tokens[expert.index]));
    let mut cpu_time = 0;
    while let Some(last) = experts.last() {
        cpu_time += tokens[last.index].max(TOKENS_PER_UPLOAD);
        if cpu_time > TOKENS_PER_UPLOAD * (experts.len() - 1) {
            break;
        }
        experts.pop();
    }
    experts.sort_by_key(|expert| expert.index);
    experts
}
