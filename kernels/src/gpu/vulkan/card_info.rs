//! What a card and its driver offer.

use std::ffi::CStr;

use ash::vk;
use serde::Serialize;

use super::Library;

const AMD: u32 = 0x1002;
/// Intel's drivers do not say. An Arc has 20 to 32.
const ASSUMED_MULTIPROCESSORS: usize = 32;
/// As in common.glsl, and what matvec.comp and flash.glsl need.
const BLOCK_THREADS: u32 = 256;
const LANES: std::ops::RangeInclusive<u32> = 4..=64;
const MIN_SHARED_BYTES: u32 = 32 << 10;
/// Kernels index an allocation with 32 bits.
const MAX_ALLOCATION_BYTES: u64 = (4 << 30) - (2 << 20);

/// The best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Discrete,
    Integrated,
    Virtual,
    Software,
}

#[derive(Debug, Clone, Serialize)]
pub struct CardInfo {
    pub number: usize,
    pub name: String,
    pub driver: String,
    pub kind: Kind,
    /// Domain, bus, device and function.
    pub pci: Option<[u32; 4]>,
    /// What the kernels need, and it does not have.
    pub lacks: Vec<&'static str>,
    pub multiprocessors: usize,
    /// Of the subgroups that the kernels run in.
    pub lanes: u32,
    /// Of a block.
    pub shared_bytes: usize,
    pub max_allocation_bytes: usize,
    /// M, N and K of the cooperative matrices that the kernels use.
    pub matrix_shape: Option<[u32; 3]>,
    /// What host memory must be aligned to, if it is to be imported.
    pub import_alignment: Option<usize>,
    #[serde(skip)]
    pub(super) has_mesa: bool,
    #[serde(skip)]
    pub(super) has_choice_of_lanes: bool,
    #[serde(skip)]
    pub(super) tick_seconds: f64,
    #[serde(skip)]
    pub(super) handle: vk::PhysicalDevice,
}

impl CardInfo {
    pub(super) fn read(library: &Library, handle: vk::PhysicalDevice) -> Self {
        let query = Query::new(library, handle);
        // SAFETY: the handle is the instance's.
        let basics = unsafe { library.instance.get_physical_device_properties(handle) };
        let mut card = Self {
            number: 0,
            name: text(basics.device_name_as_c_str().ok()),
            driver: String::new(),
            kind: match basics.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => Kind::Integrated,
                vk::PhysicalDeviceType::VIRTUAL_GPU => Kind::Virtual,
                _ => Kind::Software,
            },
            pci: None,
            lacks: Vec::new(),
            multiprocessors: 0,
            lanes: 0,
            shared_bytes: basics.limits.max_compute_shared_memory_size as usize,
            max_allocation_bytes: 0,
            matrix_shape: None,
            import_alignment: None,
            has_mesa: false,
            has_choice_of_lanes: false,
            tick_seconds: f64::from(basics.limits.timestamp_period) / 1e9,
            handle,
        };
        if basics.api_version < vk::API_VERSION_1_3 {
            card.lacks.push("Vulkan 1.3");
            return card;
        }

        let v11: vk::PhysicalDeviceVulkan11Properties = query.properties();
        let v12: vk::PhysicalDeviceVulkan12Properties = query.properties();
        let v13: vk::PhysicalDeviceVulkan13Properties = query.properties();
        card.driver = format!("{} {}", text(v12.driver_name_as_c_str().ok()), text(v12.driver_info_as_c_str().ok()));
        card.has_mesa = card.driver.contains("Mesa");
        card.max_allocation_bytes =
            v11.max_memory_allocation_size.min(v13.max_buffer_size).min(MAX_ALLOCATION_BYTES) as usize;
        // Intel's widest subgroups have too few registers, and AMD's are slower than its narrow ones.
        card.has_choice_of_lanes = v13.min_subgroup_size < v13.max_subgroup_size;
        card.lanes = v13.min_subgroup_size.max(16).min(v13.max_subgroup_size);
        card.multiprocessors = query.multiprocessors(card.kind);
        card.matrix_shape = query.matrix_shape(card.lanes);
        if query.has(ash::ext::pci_bus_info::NAME) {
            let bus: vk::PhysicalDevicePCIBusInfoPropertiesEXT = query.properties();
            card.pci = Some([bus.pci_domain, bus.pci_bus, bus.pci_device, bus.pci_function]);
        }
        // amdgpu walks every imported page at every submission (`amdgpu_cs_parser_bos`), and a token has about a hundred.
        if query.has(ash::ext::external_memory_host::NAME) && basics.vendor_id != AMD {
            let host: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT = query.properties();
            card.import_alignment = Some(host.min_imported_host_pointer_alignment as usize);
        }

        let operations = vk::SubgroupFeatureFlags::ARITHMETIC | vk::SubgroupFeatureFlags::SHUFFLE;
        let can_choose = v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        let others = [
            ("VK_EXT_memory_budget", query.has(ash::ext::memory_budget::NAME)),
            ("subgroup sums and shuffles", v11.subgroup_supported_operations.contains(operations)),
            ("subgroups of 4 to 64 lanes", LANES.contains(&card.lanes) && (can_choose || !card.has_choice_of_lanes)),
            ("blocks of 256 threads", basics.limits.max_compute_work_group_size[0] >= BLOCK_THREADS),
            ("32 KiB of shared memory", basics.limits.max_compute_shared_memory_size >= MIN_SHARED_BYTES),
        ];
        let needs = query.needed_features().into_iter().chain(others);
        card.lacks.extend(needs.filter(|(_, is_there)| !is_there).map(|(name, _)| name));
        card
    }

    pub fn shares_ram(&self) -> bool {
        matches!(self.kind, Kind::Integrated | Kind::Software)
    }

    /// What the firmware has set aside for an integrated GPU, which the system does not count as RAM.
    pub(super) fn set_aside_bytes(&self) -> Option<usize> {
        let [domain, bus, device, function] = self.pci?;
        let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function}/mem_info_vram_total");
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    pub fn why_unusable(&self) -> Option<String> {
        let lacks = self.lacks.join(", ");
        (!lacks.is_empty()).then(|| format!("{} lacks {lacks}; a newer driver may help", self.name))
    }

    /// Why it is used only if it is named.
    pub fn why_passed_over(&self) -> Option<String> {
        let is = match self.kind {
            Kind::Discrete => None,
            // Those that outrun their CPU have matrix units: Radeon 700M, Arc 130V and later.
            Kind::Integrated => self.matrix_shape.is_none().then_some("a small integrated GPU"),
            Kind::Virtual => Some("a virtual GPU"),
            Kind::Software => Some("only software"),
        };
        let reason = is.map(|is| format!("{} is {is}, which takes --device vulkan:{}", self.name, self.number));
        self.why_unusable().or(reason)
    }
}

fn text(text: Option<&CStr>) -> String {
    text.unwrap_or_default().to_string_lossy().into_owned()
}

struct Query<'a> {
    library: &'a Library,
    handle: vk::PhysicalDevice,
    extensions: Vec<vk::ExtensionProperties>,
}

impl<'a> Query<'a> {
    fn new(library: &'a Library, handle: vk::PhysicalDevice) -> Self {
        // SAFETY: the handle is the instance's.
        let extensions = unsafe { library.instance.enumerate_device_extension_properties(handle) }.unwrap_or_default();
        Self { library, handle, extensions }
    }

    fn has(&self, extension: &CStr) -> bool {
        self.extensions.iter().any(|known| known.extension_name_as_c_str() == Ok(extension))
    }

    fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self) -> T {
        let mut wanted = T::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut wanted);
        // SAFETY: the structures outlive the call.
        unsafe { self.library.instance.get_physical_device_properties2(self.handle, &mut all) };
        wanted
    }

    fn features<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self) -> T {
        let mut wanted = T::default();
        let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut wanted);
        // SAFETY: the structures outlive the call.
        unsafe { self.library.instance.get_physical_device_features2(self.handle, &mut all) };
        wanted
    }

    /// Those that `Context` enables, and that Vulkan 1.3 leaves optional.
    fn needed_features(&self) -> [(&'static str, bool); 4] {
        // SAFETY: the handle is the instance's.
        let v10 = unsafe { self.library.instance.get_physical_device_features(self.handle) };
        let v11: vk::PhysicalDeviceVulkan11Features = self.features();
        let v12: vk::PhysicalDeviceVulkan12Features = self.features();
        [
            ("shaderInt64", v10.shader_int64),
            ("storageBuffer16BitAccess", v11.storage_buffer16_bit_access),
            ("storageBuffer8BitAccess", v12.storage_buffer8_bit_access),
            ("scalarBlockLayout", v12.scalar_block_layout),
        ]
        .map(|(name, is_there)| (name, is_there == vk::TRUE))
    }

    fn multiprocessors(&self, kind: Kind) -> usize {
        if self.has(ash::amd::shader_core_properties2::NAME) {
            self.properties::<vk::PhysicalDeviceShaderCoreProperties2AMD>().active_compute_unit_count as usize
        } else if self.has(ash::nv::shader_sm_builtins::NAME) {
            self.properties::<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>().shader_sm_count as usize
        } else if kind == Kind::Discrete {
            ASSUMED_MULTIPROCESSORS
        } else {
            ASSUMED_MULTIPROCESSORS / 8
        }
    }

    /// The largest that multiplies f16 into f32, and divides the tile of a subgroup in matmul_cooperative.comp.
    fn matrix_shape(&self, lanes: u32) -> Option<[u32; 3]> {
        if !self.has(ash::khr::cooperative_matrix::NAME)
            || self.features::<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>().cooperative_matrix != vk::TRUE
            || self.features::<vk::PhysicalDeviceVulkan12Features>().shader_float16 != vk::TRUE
        {
            return None;
        }
        let functions = ash::khr::cooperative_matrix::Instance::new(&self.library.entry, &self.library.instance);
        // SAFETY: the card has the extension.
        let offers = unsafe { functions.get_physical_device_cooperative_matrix_properties(self.handle) }.ok()?;
        let mut shapes = Vec::new();
        for offer in offers {
            let has_types = [offer.a_type, offer.b_type] == [vk::ComponentTypeKHR::FLOAT16; 2]
                && [offer.c_type, offer.result_type] == [vk::ComponentTypeKHR::FLOAT32; 2];
            let divides = 16u32.is_multiple_of(offer.m_size)
                && lanes.min(16).is_multiple_of(offer.n_size)
                && 32u32.is_multiple_of(offer.k_size);
            if has_types && divides && offer.scope == vk::ScopeKHR::SUBGROUP {
                shapes.push([offer.m_size, offer.n_size, offer.k_size]);
            }
        }
        shapes.into_iter().max()
    }
}
