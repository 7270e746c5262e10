/* Stand-in for libamd_smi.so (ROCm 7.0 layouts), driven by the file named in STANDIN_GPUS.
 * See README.md. */
#include "state.h"
#include <pthread.h>
#include <unistd.h>

enum { OK, INVALID, NOT_SUPPORTED, OUT_OF_ROOM = 15, NOT_FOUND = 31, NOT_INIT = 32, TOO_SMALL = 41 };
enum { NA16 = 0xffff, STR = 256 };

/* Only the leading fields that get written are declared. */
typedef struct { u32 major, minor, release; const char *build; } Version;
typedef struct { char version[STR], date[STR], name[STR]; } Driver;
typedef struct { char model[STR], serial[STR], fru[STR], product[STR], maker[STR]; } Board;
typedef struct { u32 render, card, hsa_id, hip_id; char hip_uuid[STR]; } Enumeration;
typedef struct { u64 kfd_id; u32 node, partition; } Kfd;
typedef struct { u32 now, min, max; uint8_t locked, asleep; } Clock;
typedef struct { u64 socket; u32 current, average; u64 volts[3]; u32 limit; } Power;
typedef struct {
    char name[STR]; u32 vendor; char vendor_name[STR]; u32 subvendor; u64 device; u32 revision;
    char serial[STR]; u32 oam, compute_units; u64 gfx_target; u32 subsystem;
} Asic;
typedef struct {
    char name[STR]; u32 pid; u64 mem; char engines[64]; u64 gtt, cpu, vram; char unused[344];
} Process;
_Static_assert(sizeof(Process) == 704 && offsetof(Process, gtt) == 336, "ABI");
_Static_assert(offsetof(Asic, serial) == 532 && offsetof(Asic, gfx_target) == 800, "ABI");

/* Two large, sparsely filled records: total size and the byte offsets in use. */
enum { METRICS_SIZE = 4544, AT_EDGE = 4, AT_HOTSPOT = 6, AT_GFX_BUSY = 16, AT_MEM_BUSY = 18,
       AT_GFX_CLOCK = 54, AT_MEM_CLOCK = 58, AT_THROTTLE = 68, AT_POWER = 120,
       AT_TABLE_FORMAT = 2, AT_COUNTERS = 424 };
enum { VIOLATION_SIZE = 6016, AT_POWER_LIMITED = 121, AT_HEAT_LIMITED = 122 };

static atomic_int ready;

/* Appends "PID THREAD SYMBOL MUTEX" to the file named by STANDIN_AMDSMI_LOG. */
static void log_call(const char *symbol)
{
    const char *path = getenv("STANDIN_AMDSMI_LOG"), *only = getenv("RSMI_MUTEX_THREAD_ONLY");
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (!file) return;
    fprintf(file, "%d %lu %s %s\n", (int)getpid(), (unsigned long)pthread_self(), symbol,
            only && atoi(only) == 1 ? "private" : "shared");
    fclose(file);
}
#define begin_call(s, vendor, id, group, symbol) \
    (log_call(symbol), begin_call(s, vendor, id, group, symbol))

static u32 open_device(State *s, const void *handle, const char *group, const char *symbol,
                       const Gpu **g)
{
    int id = handle_id(handle);
    if (!ready) return NOT_INIT;
    if (id == NO_GPU) return INVALID;
    TRY(begin_call(s, AMD, id, group, symbol));
    *g = gpu_by_id(s, id);
    return *g && (*g)->vendor == AMD ? OK : NOT_FOUND;
}

/* Openers for a call: SYSTEM gives `s`, DEVICE gives `s` and `g`. */
#define SYSTEM(group, args_ok) \
    if (!ready) return NOT_INIT; \
    if (!(args_ok)) return INVALID; \
    STATE; \
    TRY(begin_call(s, AMD, NO_GPU, group, __func__))
#define DEVICE(group, args_ok) \
    if (!(args_ok)) return INVALID; \
    STATE; \
    const Gpu *g; \
    TRY(open_device(s, h, group, __func__, &g))

static u32 or_na16(u64 value) { return value == NA ? NA16 : (u32)value; }
static u64 watts(u64 mw) { return mw == NA ? NA : mw / 1000; }
static u64 serial_of(const Gpu *g) { return 0x57a0000000000000 + (u64)g->id; }
static u64 bdf_of(const Gpu *g) { return (u64)g->domain << 16 | g->bus << 8 | g->slot << 3 | g->function; }

static u32 put_number(u64 value, u64 *out)
{
    if (value == NA) return NOT_SUPPORTED;
    *out = value;
    return OK;
}

/* ---- library ---- */

u32 amdsmi_init(u64 flags)
{
    (void)flags;
    STATE;
    TRY(begin_call(s, AMD, NO_GPU, "init", __func__));
    ready = 1;
    return OK;
}

u32 amdsmi_shut_down(void)
{
    if (!atomic_exchange(&ready, 0)) return OK;
    STATE;
    if (!s || read_state(s) != STATE_OK) return OK; /* a test may already have deleted the file */
    return begin_call(s, AMD, NO_GPU, "shutdown", __func__);
}

u32 amdsmi_get_lib_version(Version *out)
{
    if (!out) return INVALID;
    const char *major = getenv("STANDIN_AMDSMI_MAJOR");
    *out = (Version){major ? (u32)atoi(major) : 26, 0, 0, "stand-in"};
    return OK;
}

u32 amdsmi_get_gpu_driver_info(void *h, Driver *out)
{
    DEVICE("driver", out);
    *out = (Driver){.name = "amdgpu"};
    strcpy(out->version, s->driver[AMD]);
    return OK;
}

/* ---- finding devices: one socket per GPU, sharing its handle ---- */

u32 amdsmi_get_socket_handles(u32 *count, void **out)
{
    SYSTEM("count", count);
    u32 n = count_gpus(s, AMD);
    if (out && *count < n) n = *count;
    for (u32 i = 0; out && i < n; i++) out[i] = &handles[nth_gpu(s, AMD, NA, i)->id];
    *count = n;
    return OK;
}

/* Only faults aimed at this call apply, so one lost GPU does not hide the others. */
u32 amdsmi_get_processor_handles(void *socket, u32 *count, void **out)
{
    int id = handle_id(socket);
    if (!ready) return NOT_INIT;
    if (!count || id == NO_GPU) return INVALID;
    STATE;
    if (s && read_state(s) == STATE_OK) {
        int aimed = 0;
        for (int i = 0; i < s->n_faults; i++)
            aimed |= (SAME(s->faults[i].call, "handle") || SAME(s->faults[i].call, __func__)) &&
                     s->faults[i].gpu == id;
        if (!aimed) id = NO_GPU;
    }
    TRY(begin_call(s, AMD, id, "handle", __func__));
    if (out && *count) out[0] = socket;
    *count = !out || *count;
    return OK;
}

u32 amdsmi_get_processor_handle_from_bdf(u64 bdf, void **out)
{
    SYSTEM("handle", out);
    const Gpu *g;
    for (u32 n = 0; (g = nth_gpu(s, AMD, NA, n)); n++)
        if (bdf_of(g) == bdf) {
            *out = &handles[g->id];
            return OK;
        }
    return NOT_FOUND;
}

u32 amdsmi_get_processor_type(void *h, u32 *out) { DEVICE("other", out); *out = 1; return OK; }
u32 amdsmi_get_gpu_device_bdf(void *h, u64 *out) { DEVICE("pci", out); return put_number(bdf_of(g), out); }

u32 amdsmi_get_gpu_device_uuid(void *h, u32 *size, char *out)
{
    DEVICE("uuid", size && out);
    if (strlen(g->uuid) >= *size) return TOO_SMALL;
    strcpy(out, g->uuid);
    return OK;
}

u32 amdsmi_get_gpu_enumeration_info(void *h, Enumeration *out)
{
    DEVICE("uuid", out);
    u32 id = (u32)g->id;
    *out = (Enumeration){128 + id, id, 1 + id, g->hip_id == NA ? index_of(s, g) : (u32)g->hip_id, ""};
    snprintf(out->hip_uuid, STR, "GPU-%016llx", (unsigned long long)serial_of(g));
    return OK;
}

u32 amdsmi_get_gpu_kfd_info(void *h, Kfd *out)
{
    DEVICE("other", out);
    *out = (Kfd){1000 + (u64)g->id, 1 + (u32)g->id, 0};
    return OK;
}

u32 amdsmi_get_gpu_asic_info(void *h, Asic *out)
{
    DEVICE("name", out);
    *out = (Asic){.vendor = 0x1002, .vendor_name = "Stand-in", .subvendor = UINT32_MAX,
                  .oam = UINT32_MAX, .compute_units = UINT32_MAX, .gfx_target = 0x942,
                  .subsystem = UINT32_MAX};
    strcpy(out->name, g->name);
    snprintf(out->serial, STR, "%016llX", (unsigned long long)serial_of(g));
    return OK;
}

u32 amdsmi_get_gpu_board_info(void *h, Board *out)
{
    DEVICE("name", out);
    *out = (Board){.maker = "Stand-in"};
    strcpy(out->product, g->name);
    return OK;
}

static u32 put_mode(const char *mode, char *out, u32 size)
{
    return snprintf(out, size, "%s", mode) < (int)size ? OK : TOO_SMALL;
}

u32 amdsmi_get_gpu_compute_partition(void *h, char *out, u32 size)
{
    DEVICE("mig", out);
    return g->mig == NA ? NOT_SUPPORTED : put_mode(g->mig ? "CPX" : "SPX", out, size);
}

u32 amdsmi_get_gpu_memory_partition(void *h, char *out, u32 size)
{
    DEVICE("mig", out);
    return g->mig == NA ? NOT_SUPPORTED : put_mode("NPS1", out, size);
}

/* ---- readings ---- */

/* Memory kinds: 0 VRAM, 1 CPU-visible VRAM, 2 GTT. */
u32 amdsmi_get_gpu_memory_total(void *h, u32 kind, u64 *out)
{
    DEVICE("memory", out && kind < 3);
    return put_number(kind == 2 ? g->gtt_total : g->total, out);
}

u32 amdsmi_get_gpu_memory_usage(void *h, u32 kind, u64 *out)
{
    DEVICE("memory", out && kind < 3);
    if (kind == 2) return put_number(g->gtt_total == NA ? NA : g->gtt_used, out);
    return put_number(g->total == NA ? NA : g->used, out);
}

u32 amdsmi_get_gpu_vram_usage(void *h, u32 out[2])
{
    DEVICE("memory", out);
    if (g->total == NA || g->used == NA) return NOT_SUPPORTED;
    out[0] = (u32)(g->total / MIB);
    out[1] = (u32)(g->used / MIB);
    return OK;
}

u32 amdsmi_get_gpu_activity(void *h, u32 out[3])
{
    DEVICE("util", out);
    out[0] = or_na16(g->util);
    out[1] = or_na16(g->mem_util);
    out[2] = NA16;
    return OK;
}

/* Sensors: 0 edge, 1 hotspot. Metric 0 is the current reading. */
u32 amdsmi_get_temp_metric(void *h, u32 sensor, u32 metric, u64 *out)
{
    DEVICE("temp", out);
    return put_number(metric || sensor > 1 ? NA : sensor ? g->hotspot : g->temp, out);
}

u32 amdsmi_get_power_info(void *h, Power *out)
{
    DEVICE("power", out);
    u32 now = or_na16(watts(g->power_mw));
    *out = (Power){now, now, NA16, {NA16, NA16, NA16},
                   g->limit_mw == NA ? NA16 : (u32)(g->limit_mw * 1000)};
    return OK;
}

/* Current, default, DPM, minimum, maximum; microwatts. */
u32 amdsmi_get_power_cap_info(void *h, u32 sensor, u64 out[5])
{
    DEVICE("power", out && sensor == 0);
    if (g->limit_mw == NA) return NOT_SUPPORTED;
    out[0] = out[1] = out[4] = g->limit_mw * 1000;
    out[2] = out[3] = 0;
    return OK;
}

/* Clock domains: 0 graphics, 4 memory. */
u32 amdsmi_get_clock_info(void *h, u32 domain, Clock *out)
{
    DEVICE("clock", out);
    if (domain != 0 && domain != 4) return NOT_SUPPORTED;
    u32 now = (u32)(domain ? g->mem_clock : g->clock);
    *out = (Clock){now, 0, now > 3000 ? now : 3000, 0, 0};
    return OK;
}

/* In both records below, a field with every bit set means "not available". */
u32 amdsmi_get_gpu_metrics_info(void *h, char *out)
{
    DEVICE("throttle", out);
    const u64 fields[][2] = {
        {AT_EDGE, g->temp},       {AT_HOTSPOT, g->hotspot},     {AT_GFX_BUSY, g->util},
        {AT_MEM_BUSY, g->mem_util}, {AT_GFX_CLOCK, g->clock},   {AT_MEM_CLOCK, g->mem_clock},
        {AT_POWER, watts(g->power_mw)},
    };
    memset(out, 0xff, METRICS_SIZE);
    for (size_t i = 0; i < LEN(fields); i++)
        memcpy(out + fields[i][0], &(uint16_t){(uint16_t)fields[i][1]}, 2);
    memcpy(out + AT_THROTTLE, &(u32){(u32)g->throttle}, 4);
    out[AT_TABLE_FORMAT] = (char)g->table_format;
    if (!g->counters || g->throttle == NA) return OK;
    /* All ticks, then those spent at each limit: PROCHOT, power, and three kinds of heat. */
    static u64 ticks[MAX_GPUS][6];
    const u64 limits[] = {0x40, 0x04, 0x20, 0, 0};
    ticks[g->id][0] += 1000;
    for (size_t i = 0; i < LEN(limits); i++) ticks[g->id][i + 1] += g->throttle & limits[i] ? 1000 : 0;
    memcpy(out + AT_COUNTERS, ticks[g->id], sizeof *ticks);
    return OK;
}

u32 amdsmi_get_violation_status(void *h, char *out)
{
    DEVICE("throttle", out);
    if (!g->counters || g->throttle == NA) return NOT_SUPPORTED;
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL); /* the real call waits too */
    memset(out, 0xff, VIOLATION_SIZE);
    out[AT_POWER_LIMITED] = (g->throttle & 0x04) != 0;
    out[AT_HEAT_LIMITED] = (g->throttle & 0x60) != 0;
    return OK;
}

/* ---- processes: compute clients only ---- */

u32 amdsmi_get_gpu_process_list(void *h, u32 *count, Process *out)
{
    DEVICE("procs", count && (out || !*count));
    u32 room = *count, n = 0;
    for (const Proc *p = s->procs; p < s->procs + s->n_procs; p++) {
        if (p->gpu != g->id || !strchr(p->type, 'C')) continue;
        if (n < room) {
            u64 mem = p->mem == NA ? 0 : p->mem;
            out[n] = (Process){.pid = (u32)p->pid, .mem = mem, .gtt = p->gtt_mem,
                               .vram = p->vram_mem == NA ? mem : p->vram_mem};
            strcpy(out[n].name, p->name);
        }
        n++;
    }
    *count = n;
    return room && n > room ? OUT_OF_ROOM : OK;
}

/* ---- the rest: the binding refuses to import unless every name it knows is exported ---- */

void amdsmi_free_name_value_pairs(void *pairs) { (void)pairs; }

#define NO(name) u32 amdsmi_##name(void) { return NOT_SUPPORTED; }
NO(clean_gpu_local_data) NO(cpu_apb_disable) NO(cpu_apb_enable) NO(first_online_core_on_cpu_socket)
NO(get_afids_from_cper) NO(get_clk_freq) NO(get_cpu_affinity_with_scope) NO(get_cpu_cclk_limit)
NO(get_cpu_core_boostlimit) NO(get_cpu_core_current_freq_limit) NO(get_cpu_core_energy)
NO(get_cpu_cores_per_socket) NO(get_cpu_current_io_bandwidth) NO(get_cpu_current_xgmi_bw)
NO(get_cpu_ddr_bw) NO(get_cpu_dimm_power_consumption) NO(get_cpu_dimm_temp_range_and_refresh_rate)
NO(get_cpu_dimm_thermal_sensor) NO(get_cpu_family) NO(get_cpu_fclk_mclk) NO(get_cpu_handles)
NO(get_cpu_hsmp_driver_version) NO(get_cpu_hsmp_proto_ver) NO(get_cpu_model) NO(get_cpu_model_name)
NO(get_cpu_prochot_status) NO(get_cpu_pwr_svi_telemetry_all_rails) NO(get_cpu_smu_fw_version)
NO(get_cpu_socket_c0_residency) NO(get_cpu_socket_count)
NO(get_cpu_socket_current_active_freq_limit) NO(get_cpu_socket_energy) NO(get_cpu_socket_freq_range)
NO(get_cpu_socket_lclk_dpm_level) NO(get_cpu_socket_power) NO(get_cpu_socket_power_cap)
NO(get_cpu_socket_power_cap_max) NO(get_cpu_socket_temperature) NO(get_cpucore_handles)
NO(get_energy_count) NO(get_esmi_err_msg) NO(get_fw_info) NO(get_gpu_accelerator_partition_profile)
NO(get_gpu_accelerator_partition_profile_config) NO(get_gpu_available_counters)
NO(get_gpu_bad_page_info) NO(get_gpu_bad_page_threshold) NO(get_gpu_bdf_id) NO(get_gpu_busy_percent)
NO(get_gpu_cache_info) NO(get_gpu_compute_process_gpus) NO(get_gpu_compute_process_info)
NO(get_gpu_compute_process_info_by_pid) NO(get_gpu_cper_entries) NO(get_gpu_ecc_count)
NO(get_gpu_ecc_enabled) NO(get_gpu_ecc_status) NO(get_gpu_event_notification) NO(get_gpu_fan_rpms)
NO(get_gpu_fan_speed) NO(get_gpu_fan_speed_max) NO(get_gpu_id) NO(get_gpu_mem_overdrive_level)
NO(get_gpu_memory_partition_config) NO(get_gpu_memory_reserved_pages)
NO(get_gpu_metrics_header_info) NO(get_gpu_od_volt_curve_regions) NO(get_gpu_od_volt_info)
NO(get_gpu_overdrive_level) NO(get_gpu_pci_bandwidth) NO(get_gpu_pci_replay_counter)
NO(get_gpu_pci_throughput) NO(get_gpu_perf_level) NO(get_gpu_pm_metrics_info)
NO(get_gpu_power_profile_presets) NO(get_gpu_process_isolation)
NO(get_gpu_ras_block_features_enabled) NO(get_gpu_ras_feature_info) NO(get_gpu_reg_table_info)
NO(get_gpu_revision) NO(get_gpu_subsystem_id) NO(get_gpu_subsystem_name)
NO(get_gpu_topo_numa_affinity) NO(get_gpu_total_ecc_count) NO(get_gpu_vbios_info)
NO(get_gpu_vendor_name) NO(get_gpu_virtualization_mode) NO(get_gpu_volt_metric)
NO(get_gpu_vram_info) NO(get_gpu_vram_vendor) NO(get_gpu_xcd_counter) NO(get_gpu_xgmi_link_status)
NO(get_hsmp_metrics_table) NO(get_hsmp_metrics_table_version) NO(get_link_metrics)
NO(get_link_topology_nearest) NO(get_minmax_bandwidth_between_processors) NO(get_pcie_info)
NO(get_processor_count_from_handles) NO(get_processor_handles_by_type) NO(get_processor_info)
NO(get_soc_pstate) NO(get_socket_info) NO(get_threads_per_core) NO(get_utilization_count)
NO(get_xgmi_info) NO(get_xgmi_plpd) NO(gpu_control_counter) NO(gpu_counter_group_supported)
NO(gpu_create_counter) NO(gpu_destroy_counter) NO(gpu_driver_reload) NO(gpu_read_counter)
NO(gpu_validate_ras_eeprom) NO(gpu_xgmi_error_status) NO(init_gpu_event_notification)
NO(is_P2P_accessible) NO(is_gpu_power_management_enabled) NO(reset_gpu) NO(reset_gpu_fan)
NO(reset_gpu_xgmi_error) NO(set_clk_freq) NO(set_cpu_core_boostlimit) NO(set_cpu_df_pstate_range)
NO(set_cpu_gmi3_link_width_range) NO(set_cpu_pcie_link_rate) NO(set_cpu_pwr_efficiency_mode)
NO(set_cpu_socket_boostlimit) NO(set_cpu_socket_lclk_dpm_level) NO(set_cpu_socket_power_cap)
NO(set_cpu_xgmi_width) NO(set_gpu_accelerator_partition_profile) NO(set_gpu_clk_limit)
NO(set_gpu_clk_range) NO(set_gpu_compute_partition) NO(set_gpu_event_notification_mask)
NO(set_gpu_fan_speed) NO(set_gpu_memory_partition) NO(set_gpu_memory_partition_mode)
NO(set_gpu_od_clk_info) NO(set_gpu_od_volt_info) NO(set_gpu_overdrive_level)
NO(set_gpu_pci_bandwidth) NO(set_gpu_perf_determinism_mode) NO(set_gpu_perf_level)
NO(set_gpu_power_profile) NO(set_gpu_process_isolation) NO(set_power_cap) NO(set_soc_pstate)
NO(set_xgmi_plpd) NO(status_code_to_string) NO(stop_gpu_event_notification) NO(topo_get_link_type)
NO(topo_get_link_weight) NO(topo_get_numa_node_number) NO(topo_get_p2p_status)
