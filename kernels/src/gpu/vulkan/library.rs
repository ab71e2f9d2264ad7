//! The Vulkan loader, and the cards that its drivers know.

use ash::{Entry, Instance, vk};

use super::{CardInfo, Kind};
use crate::DeviceError;

const NO_DRIVER: &str = "no Vulkan driver has a GPU here; for an AMD or Intel card, install Mesa's (mesa-vulkan-drivers) \
                         and join the group `render`";

pub struct Library {
    pub(super) instance: Instance,
    pub(super) entry: Entry,
}

impl Library {
    pub fn load() -> Result<Self, DeviceError> {
        // SAFETY: this is the system's loader.
        let entry = unsafe { Entry::load() }.map_err(|_| {
            DeviceError("the Vulkan loader, libvulkan.so.1, was not found; install libvulkan1 or vulkan-loader".into())
        })?;
        let application = vk::ApplicationInfo::default().application_name(c"Strata").api_version(vk::API_VERSION_1_3);
        // SAFETY: the structures outlive the call.
        match unsafe { entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None) }
        {
            Ok(instance) => Ok(Self { instance, entry }),
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => Err(DeviceError(NO_DRIVER.into())),
            Err(code) => Err(DeviceError(describe("vkCreateInstance", code))),
        }
    }

    /// At least one, in the order of their numbers. The loader's own order depends on the desktop, so a service would
    /// count otherwise than its owner.
    pub fn cards(&self) -> Result<Vec<CardInfo>, DeviceError> {
        // SAFETY: the instance is alive.
        let handles = unsafe { self.instance.enumerate_physical_devices() }.unwrap_or_default();
        let mut cards = Vec::from_iter(handles.into_iter().map(|handle| CardInfo::read(self, handle)));
        cards.sort_by_key(|card| (card.kind, card.pci, !card.has_mesa));
        for (number, card) in cards.iter_mut().enumerate() {
            card.number = number;
        }
        if cards.is_empty() { Err(DeviceError(NO_DRIVER.into())) } else { Ok(cards) }
    }

    /// The numbers of all usable cards of the best kind, or why there is none.
    pub fn preferred(&self) -> Result<Vec<usize>, DeviceError> {
        let mut cards = self.cards()?;
        let reason = cards[0].why_passed_over();
        cards.retain(|card| card.why_passed_over().is_none());
        // Two drivers may offer the same card.
        cards.dedup_by(|card, earlier| card.pci.is_some() && card.pci == earlier.pci);
        let Some(best) = cards.first() else { return Err(DeviceError(reason.unwrap_or_default())) };
        let count = if best.kind == Kind::Discrete { cards.partition_point(|card| card.kind == best.kind) } else { 1 };
        Ok(cards[..count].iter().map(|card| card.number).collect())
    }

    /// Without a number, the first that can run the kernels. If there are several, its name says which.
    pub fn choose(&self, number: Option<usize>) -> Result<CardInfo, DeviceError> {
        let cards = self.cards()?;
        let number = number.or(cards.iter().position(|card| card.lacks.is_empty())).unwrap_or(0);
        let Some(mut card) = cards.get(number).cloned() else {
            let known = Vec::from_iter(cards.iter().map(|card| format!("{} ({})", card.number, card.name)));
            return Err(DeviceError(format!("there is no GPU {number}; Vulkan has {}", known.join(", "))));
        };
        if let Some(reason) = card.why_unusable() {
            return Err(DeviceError(reason));
        }
        if cards.iter().filter(|other| other.kind == card.kind).count() > 1 {
            card.name = format!("{} as GPU {number}", card.name);
        }
        Ok(card)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the instance held this.
        unsafe { self.instance.destroy_instance(None) };
    }
}

pub(super) fn describe(function: &str, code: vk::Result) -> String {
    match code {
        vk::Result::ERROR_DEVICE_LOST => format!("Vulkan lost the device in {function}; the kernel's log says why"),
        _ => format!("Vulkan error {code:?} in {function}"),
    }
}
