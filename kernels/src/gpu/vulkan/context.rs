//! An open card's logical device, which all else is made from.

use ash::prelude::VkResult;
use ash::vk;

use super::library::describe;
use super::{CardInfo, Library};
use crate::DeviceError;
use crate::gpu::driver::Fault;

/// Calls the device unless there is a fault. A failure becomes the fault, and gives `None`.
macro_rules! call {
    ($context:expr, $name:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: handles are alive as long as their owners, and those that Vulkan wants one thread to use are locked.
        $context.checked(stringify!($name), || unsafe { $context.device.$name($($argument),*) })
    };
}
pub(super) use call;

/// A family of queues, and one of them.
#[derive(Clone, Copy)]
pub(super) struct QueuePlace {
    pub family: u32,
    pub index: u32,
}

pub(super) struct Context {
    pub device: ash::Device,
    pub card: CardInfo,
    pub fault: Fault,
    /// For kernels, and for transfers if the card has a second.
    pub queues: Vec<QueuePlace>,
    pub library: Library,
}

impl Context {
    pub fn new(library: Library, card: CardInfo) -> Result<Self, DeviceError> {
        let queues = choose_queues(&library, &card)?;
        let mut families: Vec<vk::DeviceQueueCreateInfo> = Vec::new();
        for queue in &queues {
            families.retain(|family| family.queue_family_index != queue.family);
            let family = vk::DeviceQueueCreateInfo::default().queue_family_index(queue.family);
            families.push(family.queue_priorities(&[0.5; 2][..=queue.index as usize]));
        }

        let has_matrices = card.matrix_shape.is_some();
        let mut extensions = vec![ash::ext::memory_budget::NAME.as_ptr()];
        extensions.extend(card.import_alignment.map(|_| ash::ext::external_memory_host::NAME.as_ptr()));
        extensions.extend(has_matrices.then_some(ash::khr::cooperative_matrix::NAME.as_ptr()));
        let v10 = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .scalar_block_layout(true)
            .storage_buffer8_bit_access(true)
            .shader_float16(has_matrices)
            .vulkan_memory_model(has_matrices)
            .vulkan_memory_model_device_scope(has_matrices);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .shader_integer_dot_product(true)
            .subgroup_size_control(true)
            .compute_full_subgroups(true)
            .synchronization2(true)
            .maintenance4(true);
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&families)
            .enabled_extension_names(&extensions)
            .enabled_features(&v10)
            .push_next(&mut v11)
            .push_next(&mut v12)
            .push_next(&mut v13);
        if has_matrices {
            info = info.push_next(&mut matrices);
        }
        // SAFETY: the structures outlive the call, and the card has all that they ask for.
        let device = unsafe { library.instance.create_device(card.handle, &info, None) }
            .map_err(|code| DeviceError(describe("create_device", code)))?;
        Ok(Self { device, card, fault: Fault::default(), queues, library })
    }

    pub fn checked<T>(&self, function: &str, call: impl FnOnce() -> VkResult<T>) -> Option<T> {
        self.fault.check().ok()?;
        call().map_err(|code| self.fault.set(describe(function, code))).ok()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the device held this.
        unsafe { self.device.destroy_device(None) };
    }
}

/// The queue that the desktop draws with is the last choice, so that a long prompt does not hold up the screen.
fn choose_queues(library: &Library, card: &CardInfo) -> Result<Vec<QueuePlace>, DeviceError> {
    use vk::QueueFlags as Flags;
    // SAFETY: the handle is the instance's.
    let families = unsafe { library.instance.get_physical_device_queue_family_properties(card.handle) };
    let find = |with: Flags, without: Flags| {
        families.iter().position(|family| family.queue_flags.contains(with) && !family.queue_flags.intersects(without))
    };
    let compute = find(Flags::COMPUTE, Flags::GRAPHICS).or(find(Flags::COMPUTE, Flags::empty()));
    let compute = compute.ok_or_else(|| DeviceError(format!("{} has no queue for kernels", card.name)))?;
    let mut queues = vec![QueuePlace { family: compute as u32, index: 0 }];
    if let Some(transfer) = find(Flags::TRANSFER, !(Flags::TRANSFER | Flags::SPARSE_BINDING | Flags::PROTECTED)) {
        queues.push(QueuePlace { family: transfer as u32, index: 0 });
    } else if families[compute].queue_count > 1 {
        queues.push(QueuePlace { family: compute as u32, index: 1 });
    }
    Ok(queues)
}
