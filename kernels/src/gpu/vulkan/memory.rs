//! Each allocation is one buffer. Kernels know it by its address, and copies by its handle.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use ash::prelude::VkResult;
use ash::vk::{self, MemoryPropertyFlags as Flags};

use super::context::{Context, call};
use crate::gpu::card::lock;
use crate::gpu::driver::{Address, Allocation, Place};

const HOST_MEMORY: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// A byte of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub buffer: vk::Buffer,
    pub offset: u64,
}

struct Region {
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    bytes: usize,
}

#[derive(Default)]
struct Regions {
    by_address: BTreeMap<Address, Region>,
    /// The address of each that the host sees, by where it does.
    by_host: BTreeMap<usize, Address>,
}

pub(super) struct Memory {
    types: Vec<vk::MemoryType>,
    /// One for each heap that counts as VRAM, the best first.
    vram_types: Vec<usize>,
    pinned_type: Option<usize>,
    regions: Mutex<Regions>,
    context: Arc<Context>,
}

impl Memory {
    pub fn new(context: &Arc<Context>) -> Self {
        // SAFETY: the handle is the instance's.
        let properties = unsafe { context.library.instance.get_physical_device_memory_properties(context.card.handle) };
        let types = properties.memory_types_as_slice().to_vec();
        // Of the types with some flags, the first has the fewest others.
        let find = |flags: Flags| types.iter().position(|kind| kind.property_flags.contains(flags));
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let mut vram_types = Vec::from_iter(find(Flags::DEVICE_LOCAL));
        // Drivers cut an integrated GPU's memory into two heaps, which are the same RAM.
        if let Some(other) = find(visible).filter(|_| context.card.shares_ram()) {
            vram_types.push(other);
            vram_types.dedup_by_key(|index| types[*index].heap_index);
        }
        let pinned_type = find(visible | Flags::HOST_CACHED).or(find(visible));
        Self { types, vram_types, pinned_type, regions: Mutex::default(), context: context.clone() }
    }

    pub fn total_bytes(&self) -> usize {
        self.vram_types.iter().map(|&index| self.heap(index).0).sum()
    }

    pub fn free_bytes(&self) -> usize {
        self.vram_types.iter().map(|&index| self.heap(index).1).sum()
    }

    /// The size of a type's heap, and what is left of our budget there.
    fn heap(&self, type_index: usize) -> (usize, usize) {
        let heap = self.types[type_index].heap_index as usize;
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        let Context { library, card, .. } = &*self.context;
        // SAFETY: the structures outlive the call.
        unsafe { library.instance.get_physical_device_memory_properties2(card.handle, &mut properties) };
        let size = properties.memory_properties.memory_heaps[heap].size;
        (size as usize, budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]) as usize)
    }

    pub fn allocate(&self, bytes: usize, place: Place) -> Option<Allocation> {
        let type_index = match place {
            // Past its budget, a driver may hand out memory and then lose the device.
            Place::Vram => self.vram_types.iter().copied().find(|&index| bytes <= self.heap(index).1),
            Place::Pinned => self.pinned_type,
        };
        let (address, memory) = self.add_region(bytes, type_index?, None)?;
        let mut host = null_mut();
        if place == Place::Pinned {
            host = call!(self.context, map_memory(memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()))?.cast();
            lock(&self.regions).by_host.insert(host as usize, address);
        }
        Some(Allocation { address, host })
    }

    /// The whole pages that hold these bytes. False if the driver refuses.
    pub fn import(&self, host: &[u8]) -> bool {
        let Context { library, device, card, .. } = &*self.context;
        let Some(alignment) = card.import_alignment else { return false };
        let start = host.as_ptr() as usize / alignment * alignment;
        let bytes = (host.as_ptr_range().end as usize).next_multiple_of(alignment) - start;
        let functions = ash::ext::external_memory_host::Device::new(&library.instance, device);
        let mut found = vk::MemoryHostPointerPropertiesEXT::default();
        // SAFETY: the driver only looks the address up.
        let code = unsafe {
            (functions.fp().get_memory_host_pointer_properties_ext)(
                device.handle(),
                HOST_MEMORY,
                start as _,
                &mut found,
            )
        };
        if code != vk::Result::SUCCESS || found.memory_type_bits == 0 {
            return false;
        }
        let region = self.add_region(bytes, found.memory_type_bits.trailing_zeros() as usize, Some(start));
        region.inspect(|&(address, _)| _ = lock(&self.regions).by_host.insert(start, address)).is_some()
    }

    /// A refusal is no fault.
    fn add_region(
        &self,
        bytes: usize,
        type_index: usize,
        imported: Option<usize>,
    ) -> Option<(Address, vk::DeviceMemory)> {
        let context = &self.context;
        if bytes > context.card.max_allocation_bytes {
            return None;
        }
        let mut families = Vec::from_iter(context.queues.iter().map(|queue| queue.family));
        families.dedup();
        let usage = vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_MEMORY);
        let mut info = vk::BufferCreateInfo::default().size(bytes as u64).usage(usage);
        if families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        if imported.is_some() {
            info = info.push_next(&mut external);
        }
        let buffer = call!(context, create_buffer(&info, None))?;
        let Ok(memory) = self.memory_for(buffer, type_index, imported) else {
            // SAFETY: nothing has used it.
            unsafe { context.device.destroy_buffer(buffer, None) };
            return None;
        };
        call!(context, bind_buffer_memory(buffer, memory, 0))?;
        // SAFETY: the buffer has memory.
        let address =
            unsafe { context.device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(buffer)) };
        lock(&self.regions).by_address.insert(address, Region { buffer, memory, bytes });
        Some((address, memory))
    }

    fn memory_for(&self, buffer: vk::Buffer, type_index: usize, imported: Option<usize>) -> VkResult<vk::DeviceMemory> {
        let device = &self.context.device;
        // SAFETY: the buffer is the device's.
        let needs = unsafe { device.get_buffer_memory_requirements(buffer) };
        if needs.memory_type_bits >> type_index & 1 == 0 {
            return Err(vk::Result::ERROR_FEATURE_NOT_PRESENT);
        }
        let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_MEMORY);
        let mut info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(type_index as u32)
            .push_next(&mut flags);
        if let Some(start) = imported {
            import.p_host_pointer = start as _;
            info = info.push_next(&mut import);
        }
        // SAFETY: imported pages stay mapped until they are unpinned.
        unsafe { device.allocate_memory(&info, None) }
    }

    /// # Safety
    /// Nothing may use the allocation that holds this address any more.
    pub unsafe fn free(&self, address: Address) {
        let mut regions = lock(&self.regions);
        let Some(&start) = regions.by_address.range(..=address).next_back().map(|(start, _)| start) else { return };
        regions.by_host.retain(|_, other| *other != start);
        if let Some(region) = regions.by_address.remove(&start) {
            // SAFETY: as the caller promises.
            unsafe { self.destroy(&region) };
        }
    }

    unsafe fn destroy(&self, region: &Region) {
        // SAFETY: the callers know that it is unused.
        unsafe {
            self.context.device.destroy_buffer(region.buffer, None);
            self.context.device.free_memory(region.memory, None);
        }
    }

    /// Where kernels see these bytes, if they are pinned.
    pub fn address_of(&self, host: *const [u8]) -> Option<Address> {
        let regions = lock(&self.regions);
        let (start, address) = regions.by_host.range(..=host.addr()).next_back()?;
        let offset = host.addr() - start;
        (offset + host.len() <= regions.by_address[address].bytes).then_some(address + offset as Address)
    }

    pub fn spot(&self, address: Address) -> Spot {
        let regions = lock(&self.regions);
        let (start, region) = regions.by_address.range(..=address).next_back().expect("it was allocated");
        Spot { buffer: region.buffer, offset: address - start }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for region in lock(&self.regions).by_address.values() {
            // SAFETY: the driver has waited for its queues.
            unsafe { self.destroy(region) };
        }
    }
}
