//! A mixture of experts on each device. They are not part of [`Device`], because they live beyond it.

use std::rc::Rc;

use fastrand::Rng;

use super::Mixture;
use super::trial::random_matrix;
use crate::cpu::{Cpu, Rows};
use crate::gpu::{Buffer, ExpertSlots, Gpu, Missing, Moe, Upload};
use crate::{Activation, Device, DeviceError, Expert, ExpertId, Format, Matrix, Router, Routing};

pub(super) const LAYERS: usize = 2;

impl Mixture {
    /// The rows and the columns of every matrix.
    pub(super) fn width(&self) -> usize {
        self.formats.iter().map(|format| format.block().0).fold(64, usize::max)
    }

    pub fn swiglu(formats: [Format; 3], count: usize, routing: Routing) -> Self {
        let activation = Activation::Silu;
        Self { formats, count, routing, activation, has_biases: false, cached: 0, missing: Missing::OnCpu }
    }

    /// Gate, up and down. Each expert's matrices start a row after those of the one before.
    pub(super) fn stacks(&self, rng: &mut Rng) -> Result<[Matrix; 3], DeviceError> {
        let [gate, up, down] =
            self.formats.map(|format| random_matrix(format, self.width() + LAYERS * self.count, self.width(), rng));
        Ok([gate?, up?, down?])
    }

    fn layers(&self, stacks: &[Matrix; 3]) -> Vec<Vec<Expert>> {
        let expert = |first: usize| {
            let [gate, up, down] = stacks.each_ref().map(|stack| stack.slice(first..first + self.width()));
            let mut rng = Rng::with_seed(first as u64);
            let bias = |_| Vec::from_iter((0..self.width()).map(|_| rng.f32() - 0.5));
            let biases = self.has_biases.then(|| std::array::from_fn(bias).into());
            let gate = (self.activation != Activation::Relu).then_some(gate);
            Expert { gate, up, down, biases, activation: self.activation }
        };
        (0..LAYERS).map(|layer| (layer * self.count..(layer + 1) * self.count).map(expert).collect()).collect()
    }
}

pub(super) trait MoeDevice: Device {
    type Layers;

    fn load_experts(&self, mixture: Mixture, stacks: &[Matrix; 3]) -> Result<Self::Layers, DeviceError>;

    /// The sum of what each layer makes of `x`, gated by `x`. On a GPU the first is the second's shared expert.
    fn mix(
        &self,
        layers: &mut Self::Layers,
        mixture: Mixture,
        x: &Self::Buffer,
        routers: [Router<Self>; LAYERS],
    ) -> Self::Buffer;
}

impl MoeDevice for Cpu {
    type Layers = Vec<Vec<Expert>>;

    fn load_experts(&self, mixture: Mixture, stacks: &[Matrix; 3]) -> Result<Self::Layers, DeviceError> {
        Ok(mixture.layers(stacks))
    }

    fn mix(&self, layers: &mut Self::Layers, mixture: Mixture, x: &Rows, routers: [Router<Self>; LAYERS]) -> Rows {
        let routed = routers.map(|router| self.route(&router, mixture.routing));
        let mut sum = self.mix_experts(layers, 0, x, &routed[0], &|_| true);
        let second = self.mix_experts(layers, 1, x, &routed[1], &|_| true);
        self.add(&mut sum, &second, 1.0);
        self.gate(&mut sum, x, Activation::Sigmoid);
        sum
    }
}

impl MoeDevice for Gpu {
    type Layers = Moe;

    fn load_experts(&self, mixture: Mixture, stacks: &[Matrix; 3]) -> Result<Moe, DeviceError> {
        let slots = ExpertSlots::new(self, Rc::new(mixture.layers(stacks)), LAYERS, mixture.count)?;
        let mut moe = Moe::new(self, slots, mixture.routing.top_k)?;
        let slots = &mut moe.slots;
        // Only the gates, so that the others go through the ring.
        slots.pin(std::slice::from_ref(stacks[0].bytes()), &mut |_| ());
        let has_room = (0..mixture.cached).all(|_| slots.grow())
            && (mixture.missing == Missing::OnCpu || slots.take_stream_buffers());
        if !has_room {
            self.card().fault()?;
            return Err(DeviceError("no room for the GPU's check".into()));
        }
        let mut uploads = Vec::new();
        for layer in 0..LAYERS {
            for slot in 0..mixture.cached {
                let index = (slot * mixture.count / mixture.cached + layer) % mixture.count;
                uploads.push(Upload { expert: ExpertId { layer, index }, slot });
            }
        }
        slots.upload(&uploads);
        slots.wait_for_uploads();
        Ok(moe)
    }

    fn mix(&self, moe: &mut Moe, mixture: Mixture, x: &Buffer, routers: [Router<Self>; LAYERS]) -> Buffer {
        moe.slots.start_pass(self, mixture.missing);
        let mut first = Some(moe.forward(self, 0, mixture.routing, x, &routers[0], &mut || None));
        let mut sum = moe.forward(self, 1, mixture.routing, x, &routers[1], &mut || first.take());
        self.gate(&mut sum, x, Activation::Sigmoid);
        sum
    }
}
