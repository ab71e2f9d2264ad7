//! Calls to the NVIDIA driver, and the cards that it knows.
//!
//! The first failure is kept as the fault. No call is made after it, so callers check once, before they trust a result.

use std::ffi::CStr;
use std::ptr::null;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use serde::Serialize;

use super::api::{Api, Code, SUCCESS, TOO_OLD};
use crate::DeviceError;
use crate::gpu::driver::Fault;

/// Turing chips without tensor cores report the same capability as those with them, so only their names tell.
const WITHOUT_TENSOR_CORES: [&str; 10] =
    ["GTX", "MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000"];

/// Calls the driver unless there is a fault, and gives its code, which becomes no fault.
macro_rules! attempt {
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: handles are alive as long as their owners, and pointers are to values of the types that the driver
        // expects.
        $library.fault.check().ok().map(|()| unsafe { ($library.api.$name)($($argument),*) })
    };
}

/// Calls the driver unless there is a fault. A failure becomes the fault.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {
        if let Some(code) = $crate::gpu::cuda::library::attempt!($library, $name($($argument),*)) {
            $library.note(stringify!($name), code);
        }
    };
}
pub(super) use {attempt, call};

pub struct Library {
    pub(super) api: Api,
    /// Of CUDA, as in 12020 for 12.2.
    pub version: i32,
    pub(super) fault: Fault,
}

#[derive(Debug, Clone, Serialize)]
pub struct CardInfo {
    /// As in `nvidia-smi`, which counts along the PCI bus.
    pub number: usize,
    /// As in CUDA, which puts the fastest first.
    pub ordinal: i32,
    pub name: String,
    /// Domain, bus and device.
    pub pci: [usize; 3],
    pub capability: [usize; 2],
    pub tensor_cores: bool,
    pub multiprocessors: usize,
    /// The shared memory of a multiprocessor.
    pub shared_bytes: usize,
    /// The memory's nominal rate.
    pub bytes_per_second: f64,
    #[serde(skip)]
    pub(super) handle: CUdevice,
}

impl Library {
    pub fn load() -> Result<Self, DeviceError> {
        let mut library = Self { api: Api::load()?, version: 0, fault: Fault::default() };
        let mut version = 0;
        call!(library, cuInit(0));
        call!(library, cuDriverGetVersion(&mut version));
        library.fault.check()?;
        if version < 12020 {
            return Err(DeviceError(TOO_OLD.into()));
        }
        library.version = version;
        Ok(library)
    }

    /// In the order of their numbers.
    pub fn cards(&self) -> Result<Vec<CardInfo>, DeviceError> {
        let mut count = 0;
        call!(self, cuDeviceGetCount(&mut count));
        let mut cards: Vec<_> = (0..count).map(|ordinal| self.card(ordinal)).collect();
        cards.sort_by_key(|card| card.pci);
        for (number, card) in cards.iter_mut().enumerate() {
            card.number = number;
        }
        self.fault.check()?;
        Ok(cards)
    }

    /// Without a number, the card that CUDA ranks first. If there are several, its name says which.
    pub fn choose(&self, number: Option<usize>) -> Result<CardInfo, DeviceError> {
        let cards = self.cards()?;
        let found = match number {
            Some(number) => cards.get(number),
            None => cards.iter().find(|card| card.ordinal == 0),
        };
        let Some(mut card) = found.cloned() else {
            let known: Vec<_> = cards.iter().map(|card| format!("{} ({})", card.number, card.name)).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(DeviceError(format!("there is no GPU {}; the driver has {known}", number.unwrap_or(0))));
        };
        if card.capability < [7, 5] {
            let name = card.name;
            return Err(DeviceError(format!("{name} is too old; Strata needs Turing (RTX 20, GTX 16) or newer")));
        }
        if cards.len() > 1 {
            card.name = format!("{} as GPU {}", card.name, card.number);
        }
        Ok(card)
    }

    fn card(&self, ordinal: i32) -> CardInfo {
        let mut handle = 0;
        let mut name = [0u8; 128];
        call!(self, cuDeviceGet(&mut handle, ordinal));
        call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 127, handle));
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let get = |attribute| {
            let mut value = 0;
            call!(self, cuDeviceGetAttribute(&mut value, attribute, handle));
            value as usize
        };
        let kilohertz = get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
        let bus_bits = get(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
        CardInfo {
            number: 0,
            ordinal,
            pci: [
                get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID),
            ],
            capability: [
                get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ],
            tensor_cores: !name.split(' ').any(|word| WITHOUT_TENSOR_CORES.contains(&word)),
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
            bytes_per_second: 2e3 * kilohertz as f64 * bus_bits as f64 / 8.0,
            name,
            handle,
        }
    }

    pub(super) fn note(&self, function: &str, code: Code) {
        if code == SUCCESS {
            return;
        }
        let mut text = null();
        // SAFETY: the driver gives a static string, or leaves the pointer null.
        let text = unsafe {
            (self.api.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        self.fault.set(format!("CUDA error {code} in {function}: {}", text.to_string_lossy()));
    }
}
