//! What the kernel says of this process.

use rustix::param::{clock_ticks_per_second, page_size};

#[derive(Clone, Copy)]
pub(super) struct Process {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
}

impl Process {
    /// None where `/proc` is not mounted.
    pub fn read() -> Option<Self> {
        let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
        // The second field is the program's name, which may have spaces and brackets in it.
        let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let (user_ticks, system_ticks, resident_pages) = (field(14)?, field(15)?, field(24)?);
        Some(Self {
            cpu_seconds: (user_ticks + system_ticks) as f64 / clock_ticks_per_second() as f64,
            resident_bytes: resident_pages * page_size() as u64,
        })
    }
}
