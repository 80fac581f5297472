//! The macro that turns the rows of the table of settings into code.

/// From one row for each setting, defines the struct `Values` and its defaults, the builder methods
/// of `Config`, and the list `SETTINGS`. The table explains a row's syntax.
macro_rules! settings {
    ($(
        $(#[doc = $help:literal])+
        $name:ident: $type:ident $(= $default:expr)?,
            variable: $variable:literal
            $(, nccl: ($nccl_variable:literal, $nccl_accepts:literal, $nccl_parse:expr))?
            $(, range: $range:expr)?
            $(, default_aliases: [$($alias:literal),+])?
            $(, check: $check:expr)?
            $(, same_on_all_ranks: $description:literal)?;
    )+) => {
        /// The value of each setting. A `Config` dereferences to it, so the other crates read
        /// `config.timeout`, but can change a setting only through the methods of `Config`.
        #[derive(Clone, Debug)]
        pub struct Values {
            $($(#[doc = $help])+ pub $name: settings!(@field $type $(= $default)?),)+
            /// The kernel crates that can be launched.
            pub kernels: Vec<Kernels>,
            /// The ticket at which the rings start counting. Tests set it to cover the wrap-around.
            pub first_ticket: u64,
        }

        impl Default for Values {
            fn default() -> Self {
                Self { $($name: settings!(@default $($default)?),)+ kernels: Vec::new(), first_ticket: 0 }
            }
        }

        impl Config {$(
            $(#[doc = $help])+
            #[doc = ""]
            $(#[doc = concat!("The default is `", stringify!($default), "`.")])?
            $(#[doc = concat!("The range is `", stringify!($range), "`.")])?
            #[doc = concat!("Its variable is `", $variable, "`" $(, ", or else `", $nccl_variable, "`")?, ".")]
            $(#[doc = concat!("All ranks must agree on ", $description, ".")])?
            #[must_use]
            pub fn $name(mut self, $name: settings!(@argument $type)) -> Self {
                let value: $type = $name.into();
                self.values.$name = value.into();
                self.sources.insert($variable, $variable);
                self
            }
        )+}

        /// Every setting.
        pub const SETTINGS: &[Setting] = &[$(Setting {
            name: stringify!($name),
            variable: $variable,
            nccl: settings!(@option $(NcclVariable {
                name: $nccl_variable,
                accepts: $nccl_accepts,
                parse: |values, text| {
                    values.$name = $nccl_parse(text)?;
                    Some(())
                },
            })?),
            help: concat!($($help),+).trim_ascii(),
            same_on_all_ranks: settings!(@option $($description)?),
            default_aliases: &[$($($alias),+)?],
            syntax: <$type as Value>::syntax,
            range: settings!(@option $(|| show_range::<$type>(&$range))?),
            parse: |values, text| {
                values.$name = <$type as Value>::parse(text)?.into();
                Some(())
            },
            reset: |values| values.$name = settings!(@default $($default)?),
            show: |values| Option::<&$type>::from(&values.$name).map(Value::show),
            check: |values| {
                let Some(_value) = Option::<&$type>::from(&values.$name) else { return Ok(()) };
                $(check_range(_value, &$range)?;)?
                $($check(_value)?;)?
                Ok(())
            },
        },)+];
    };

    // A setting with no default is an `Option`.
    (@field $type:ident) => { Option<$type> };
    (@field $type:ident = $default:expr) => { $type };
    (@default) => { None };
    (@default $default:expr) => { $default };

    (@option) => { None };
    (@option $value:expr) => { Some($value) };

    // What a builder method takes.
    (@argument String) => { impl Into<String> };
    (@argument PathBuf) => { impl Into<PathBuf> };
    (@argument Partition) => { u16 };
    (@argument $type:ident) => { $type };
}

pub(super) use settings;
