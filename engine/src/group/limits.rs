//! The bounds on what clients can make a coordinator hold.

/// Groups in one coordinator.
pub const MAX_GROUPS: usize = 16_384;

/// Members of one group. As many again may hold an id that they have not yet joined with.
pub const MAX_MEMBERS: usize = 10_000;

/// A group, member, instance or rack id, or the name of a protocol or of a subscribed topic.
pub const MAX_NAME_BYTES: usize = 4096;

/// The protocols that one classic member offers.
pub const MAX_PROTOCOLS: usize = 64;

/// One member's names, protocol metadata and subscription together.
pub const MAX_MEMBER_BYTES: usize = 4 << 20;

/// The sum of that over a group; and, apart from it, the assignments of a classic group.
pub const MAX_GROUP_BYTES: usize = 32 << 20;

/// The text of a regular expression.
pub const MAX_REGEX_BYTES: usize = 16 << 10;

/// The same, if it uses Unicode. The limit on the compiled size acts only after parsing, and `\pL` parses into kilobytes.
pub const MAX_UNICODE_REGEX_BYTES: usize = 1 << 10;

/// A regular expression once compiled.
pub const MAX_COMPILED_REGEX_BYTES: usize = 256 << 10;

/// Distinct regular expressions in one coordinator.
pub const MAX_REGEXES: usize = 1024;

/// The note that a client may store with an offset.
pub const MAX_OFFSET_METADATA_BYTES: usize = 4096;
