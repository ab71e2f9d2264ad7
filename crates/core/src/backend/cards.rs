//! Which cards run a model, and which of its layers each gets.

use std::sync::Arc;

use strata_kernels::DeviceError;
use strata_kernels::gpu::{Api, Card, SPLIT_ROWS, cuda};

use super::plan::Sizes;
use super::vram::{VramPlan, wanted_slots};
use crate::model::{Model, Part};
use crate::protocol::engine::{Device, EngineConfig};

/// One card's share of the model.
pub struct Share {
    pub card: Arc<Card>,
    pub part: Part,
    pub sizes: Sizes,
    pub plan: VramPlan,
}

impl Share {
    fn new(card: &Arc<Card>, part: Part, model: &Model, config: &EngineConfig) -> Result<Self, DeviceError> {
        let slots = wanted_slots(&Sizes::of(model, 1), config.expert_cache);
        let sizes = Sizes::of_part(model, &part, config.parallel);
        let plan = VramPlan::new(&sizes, config, slots, card.spare_bytes(), card.limits())?;
        Ok(Self { card: card.clone(), part, sizes, plan })
    }
}

/// At least one. Cards that were named must all work; under `auto`, one that does not is left out with a warning.
pub struct Cards {
    pub open: Vec<Arc<Card>>,
    pub warnings: Vec<String>,
    were_named: bool,
}

impl Cards {
    /// Unless it is told which, it prefers CUDA's.
    pub fn open(config: &EngineConfig) -> Result<Self, DeviceError> {
        if let Some((api, numbers)) = config.device.named() {
            return Self::open_these(api, numbers, config);
        }
        let open_best = |api: Api| {
            let mut numbers = api.numbers()?;
            if let Device::Prefer(place) = config.device {
                numbers = vec![numbers.get(place).copied().unwrap_or(place)];
            }
            Self::open_these(api, &numbers, config)
        };
        open_best(Api::Cuda).or_else(|cuda_reason| {
            let mut cards =
                open_best(Api::Vulkan).map_err(|reason| DeviceError(format!("{cuda_reason}, and {reason}")))?;
            if cuda::has_driver() {
                cards.warnings.push(format!("CUDA is not used: {cuda_reason}"));
            }
            Ok(cards)
        })
    }

    fn open_these(api: Api, numbers: &[usize], config: &EngineConfig) -> Result<Self, DeviceError> {
        let mut cards = Self { open: Vec::new(), warnings: Vec::new(), were_named: config.device != Device::Auto };
        if numbers.is_empty() {
            cards.open.push(api.open(None, &config.gpu_bypass)?);
        }
        for (index, &number) in numbers.iter().enumerate() {
            if numbers[..index].contains(&number) {
                return Err(DeviceError(format!("GPU {number} is named twice")));
            }
            match api.open(Some(number), &config.gpu_bypass) {
                Ok(card) => cards.open.push(card),
                Err(error) if cards.were_named || (cards.open.is_empty() && index + 1 == numbers.len()) => {
                    return Err(error);
                }
                Err(error) => cards.warnings.push(format!("GPU {number} is not used: {error}")),
            }
        }
        Ok(cards)
    }

    /// Keeps the cards that pass.
    pub fn check(&mut self, mut check: impl FnMut(&Arc<Card>) -> Result<(), DeviceError>) -> Result<(), DeviceError> {
        for index in (0..self.open.len()).rev() {
            if let Err(error) = check(&self.open[index]) {
                self.leave_out(index, error)?;
            }
        }
        Ok(())
    }

    /// Splits the model by layers, in proportion to the room that the cards' budgets have left.
    pub fn share_out(&mut self, model: &Model, config: &EngineConfig) -> Result<Vec<Share>, DeviceError> {
        loop {
            let smallest = (0..self.open.len()).rev().min_by_key(|&index| self.open[index].spare_bytes());
            match self.split(model, config) {
                Ok(shares) => return Ok(shares),
                Err(error) => self.leave_out(smallest.expect("there is a card"), error)?,
            }
        }
    }

    /// The same shares, with each card's budget lowered to what its own can use. The rest is for other engines.
    pub fn leave_surplus(
        &self,
        shares: &[Share],
        model: &Model,
        config: &EngineConfig,
    ) -> Result<Vec<Share>, DeviceError> {
        let mut lowered = Vec::new();
        for Share { card, part, plan, .. } in shares {
            card.set_budget(card.used_bytes() + card.spare_bytes() - plan.surplus_bytes());
            lowered.push(Share::new(card, part.clone(), model, config)?);
        }
        Ok(lowered)
    }

    fn split(&self, model: &Model, config: &EngineConfig) -> Result<Vec<Share>, DeviceError> {
        let depth = model.layers.len();
        if self.open.len() > depth {
            return Err(DeviceError(format!("the model has only {depth} layers")));
        }
        let mut shares = Vec::new();
        let mut first = 0;
        for (card, count) in self.open.iter().zip(self.layer_counts(model)) {
            shares.push(Share::new(card, model.part(first..first + count), model, config)?);
            first += count;
        }
        // Every card takes a prompt in chunks of the same length.
        let chunks = Vec::from_iter(shares.iter().map(|share| share.plan.chunk_tokens(share.plan.left_bytes, false)));
        if !self.were_named
            && chunks.iter().any(|&rows| rows <= SPLIT_ROWS)
            && chunks.iter().any(|&rows| rows > SPLIT_ROWS)
        {
            return Err(DeviceError("it has so little VRAM that it would slow prompts down".into()));
        }
        Ok(shares)
    }

    /// Each layer goes to the card that then still has the most room for each of its own.
    fn layer_counts(&self, model: &Model) -> Vec<usize> {
        let depth = model.layers.len();
        let last = self.open.len() - 1;
        let end = Sizes::of_part(model, &model.part(depth..depth), 1);
        let mut counts = vec![1; self.open.len()];
        for _ in self.open.len()..depth {
            let room_for_each = |index: usize| {
                let (head_bytes, mtp_layers) =
                    if index == last { (end.dense, end.expert_matrices.len()) } else { (0, 0) };
                self.open[index].spare_bytes().saturating_sub(head_bytes) / (counts[index] + mtp_layers + 1)
            };
            let index = (0..counts.len()).max_by_key(|&index| room_for_each(index)).expect("there is a card");
            counts[index] += 1;
        }
        counts
    }

    fn leave_out(&mut self, index: usize, reason: DeviceError) -> Result<(), DeviceError> {
        let name = &self.open[index].limits().name;
        if self.were_named || self.open.len() == 1 {
            return Err(DeviceError(format!("{name}: {reason}")));
        }
        self.warnings.push(format!("{name} is not used: {reason}"));
        self.open.remove(index);
        Ok(())
    }
}
