//! Kernels as the driver compiles them: once for each set of constants, when that is first launched. Drivers keep the
//! results on disk.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex};

use ash::vk;
use bytemuck::{Pod, Zeroable};

use super::context::{Context, call};
use super::spirv;
use crate::gpu::card::lock;
use crate::gpu::driver::{Address, Kernel, KernelName};
use crate::gpu::launch::{Constants, Launch};

/// `Dispatch` in common.glsl.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PushConstants {
    pub arguments: Address,
    pub blocks: [u32; 3],
    pub first_block: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    name: KernelName,
    threads: u32,
    constants: Constants,
}

pub(super) struct Pipelines {
    pub layout: vk::PipelineLayout,
    /// By their handles.
    names: Mutex<Vec<KernelName>>,
    compiled: Mutex<HashMap<Variant, vk::Pipeline>>,
    context: Arc<Context>,
}

impl Pipelines {
    pub fn new(context: &Arc<Context>) -> Option<Self> {
        let range = vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE);
        let ranges = [range.size(size_of::<PushConstants>() as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
        let layout = call!(context, create_pipeline_layout(&info, None))?;
        Some(Self { layout, names: Mutex::default(), compiled: Mutex::default(), context: context.clone() })
    }

    pub fn add(&self, name: KernelName) -> Kernel {
        let mut names = lock(&self.names);
        names.push(name);
        Kernel { handle: names.len() - 1, shared_bytes: 0 }
    }

    pub fn name(&self, kernel: Kernel) -> KernelName {
        lock(&self.names)[kernel.handle]
    }

    pub fn of(&self, launch: &Launch) -> Option<vk::Pipeline> {
        // Kernels whose blocks depend on their threads ask for one of these sizes.
        let threads = launch.shape.threads.next_power_of_two().clamp(64, 256) as u32;
        let variant = Variant { name: self.name(launch.kernel), threads, constants: launch.arguments.constants() };
        match lock(&self.compiled).entry(variant) {
            Entry::Occupied(entry) => Some(*entry.get()),
            Entry::Vacant(entry) => Some(*entry.insert(self.compile(variant)?)),
        }
    }

    fn compile(&self, Variant { name, threads, constants }: Variant) -> Option<vk::Pipeline> {
        let Context { device, card, .. } = &*self.context;
        // By their numbers in common.glsl and matmul_cooperative.comp.
        let values = [&[threads, threads, card.lanes][..], &card.matrix_shape.unwrap_or_default(), &constants].concat();
        let entry = |number| vk::SpecializationMapEntry { constant_id: number, offset: 4 * number, size: 4 };
        let entries = Vec::from_iter((0..values.len() as u32).map(entry));
        let values = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));

        let code = spirv::of(name);
        let module =
            call!(self.context, create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None))?;
        let mut lanes =
            vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(card.lanes);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&values);
        if card.has_choice_of_lanes {
            stage = stage.push_next(&mut lanes);
        }
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: the structures outlive the call, and a pipeline does not need its module.
        let pipelines = unsafe {
            let pipelines = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            pipelines
        };
        let doing = format!("compiling {} {}", name.0, name.1);
        self.context.checked(&doing, || pipelines.map_err(|(_, code)| code))?.pop()
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: the driver has waited for its queues.
        unsafe {
            for &pipeline in lock(&self.compiled).values() {
                self.context.device.destroy_pipeline(pipeline, None);
            }
            self.context.device.destroy_pipeline_layout(self.layout, None);
        }
    }
}
