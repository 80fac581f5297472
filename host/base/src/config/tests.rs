//! Tests of reading settings from variables and from text.

use super::*;

/// The settings in an environment that has this one variable.
fn with(name: &str, value: &str) -> Result<Config> {
    Config::default().with_variables(&Variables::from_iter([(name, value)]))
}

#[test]
fn variables_are_read_as_people_type_them() {
    for text in ["2s", " 2 s ", "2S", "2000ms", "2sec"] {
        assert_eq!(with("GIN_TIMEOUT", text).unwrap().timeout, Duration::from_secs(2), "{text}");
    }
    assert_eq!(with("GIN_TIMEOUT", "1.5s").unwrap().timeout, Duration::from_millis(1500));
    assert_eq!(with("GIN_RING_DEPTH", "4 k").unwrap().ring_depth, 4096);
    assert_eq!(with("GIN_TRANSPORT", "Verbs\r").unwrap().transport, Transport::Verbs);
    assert!(with("GIN_PROXY_SPIN", "ON").unwrap().proxy_spin);
    assert_eq!(with("GIN_CONTEXTS", "").unwrap().contexts, 4);
}

#[test]
fn a_bad_value_names_its_variable_and_what_it_takes() {
    for (name, value, takes) in [
        ("GIN_TIMEOUT", "30", "with its unit"),
        ("GIN_TIMEOUT", "0s", "1ms to"),
        ("GIN_BACKEND", "rocm", "cpu or cuda"),
        ("GIN_CONTEXTS", "0", "1 to 256"),
        ("GIN_SIGNALS", "-1", "whole number"),
        ("GIN_RING_DEPTH", "1000", "power of two"),
        ("GIN_IB_GID_INDEX", "256", "0 to 255"),
        ("GIN_PRETEND_NODE_SIZE", "0", "1 to"),
        ("GIN_TCP_SOCKETS", "17", "1 to 16"),
        ("GIN_IB_SL", "16", "0 to 15"),
        ("GIN_IB_PKEY", "0", "not an index"),
        ("GIN_IB_PKEY", "ffff", "such as 0x8001"),
        ("GIN_IB_PKEY", "0x10000", "16-bit"),
        ("GIN_PROXY_CPUS", "7-4", "such as 2,4-7"),
        ("GIN_PROXY_CPUS", "0-99999999999", "cores below"),
        ("NCCL_IB_TC", "256", "0 to 255"),
        ("NCCL_IB_GID_INDEX", "three", "-1 to 255"),
        ("NCCL_IB_RETRY_CNT", "-1", "0 to 7"),
    ] {
        let message = with(name, value).unwrap_err().to_string();
        assert!(message.starts_with(name) && message.contains(takes), "{message}");
    }
}

/// `config`, overridden by an environment that has these variables.
fn over(config: Config, variables: &[(&str, &str)]) -> Config {
    config.with_variables(&variables.iter().copied().collect()).unwrap()
}

#[test]
fn network_settings_are_read_as_people_type_them() {
    assert_eq!(with("GIN_TRANSPORT", "TCP").unwrap().transport, Transport::Tcp);
    assert!(!with("GIN_ALLOW_FALLBACK", "No").unwrap().allow_fallback);
    assert_eq!(with("GIN_MAX_MESSAGE", "2 MiB").unwrap().max_message, 2_097_152);
    assert_eq!(with("GIN_IB_PKEY", "0X7FFF").unwrap().ib_pkey, Some(Partition::Key(32_767)));
    assert_eq!(with("GIN_IB_TC", "0x68").unwrap().ib_tc, 104);
    assert_eq!(with("GIN_PROXY_CPUS", "None").unwrap().proxy_cpus, ProxyCpus::Unpinned);
    for text in ["2,4-6", "2, 4 - 6,", "2 4 5 6"] {
        let cpus = with("GIN_PROXY_CPUS", text).unwrap().proxy_cpus.clone();
        assert_eq!(cpus, ProxyCpus::List(vec![2, 4, 5, 6]), "{text}");
    }
}

#[test]
fn nccls_variables_come_after_ours_and_after_the_programs_choices() {
    let nccl = [("NCCL_IB_TIMEOUT", "22"), ("NCCL_IB_HCA", "mlx5"), ("NCCL_IB_DISABLE", "1")];
    let seen = |config: Config| {
        let source = config.source_of("GIN_IB_HCA");
        (config.ib_timeout, config.ib_disable, source, config.ib_hca.clone())
    };
    let inherited = over(Config::default(), &nccl);
    assert_eq!(seen(inherited.clone()), (22, true, "NCCL_IB_HCA", Some("mlx5".into())));

    // A choice counts even if it is the default.
    let expected = (18, false, "GIN_IB_HCA", Some("rxe".into()));
    let choose = |config: Config| config.ib_timeout(18).ib_hca("rxe").ib_disable(false);
    assert_eq!(seen(over(choose(Config::default()), &nccl)), expected);
    assert_eq!(seen(choose(inherited)), expected);
    let ours = [("GIN_IB_TIMEOUT", "18"), ("GIN_IB_HCA", "rxe"), ("GIN_IB_DISABLE", "0")];
    assert_eq!(seen(over(Config::default(), &[nccl, ours].concat())), expected);

    let overruled = [("GIN_IB_GID_INDEX", "auto"), ("NCCL_IB_GID_INDEX", "nonsense")];
    assert_eq!(over(Config::default(), &overruled).ib_gid_index, None);
}

#[test]
fn nccls_variables_keep_nccls_meanings() {
    assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().ib_gid_index, None);
    assert_eq!(with("NCCL_IB_GID_INDEX", "3").unwrap().ib_gid_index, Some(3));
    assert_eq!(with("NCCL_IB_TC", "-1").unwrap().ib_tc, 0);
    assert_eq!(with("NCCL_IB_TC", "0x6A").unwrap().ib_tc, 106);
    assert_eq!(with("NCCL_IB_SL", "010").unwrap().ib_sl, 8);
    assert_eq!(with("NCCL_IB_TIMEOUT", "0").unwrap().ib_timeout, 0);
    assert_eq!(with("NCCL_IB_TIMEOUT", "32").unwrap().ib_timeout, 0);
    assert_eq!(with("NCCL_IB_RETRY_CNT", "13").unwrap().ib_retries, 7);
    assert_eq!(with("NCCL_IB_PKEY", "1").unwrap().ib_pkey, Some(Partition::Index(1)));
}

#[test]
fn a_setting_is_set_and_read_by_any_spelling_of_its_name() {
    for name in ["ring_depth", "GIN_RING_DEPTH", "--ring-depth", " Ring_Depth "] {
        let mut config = Config::default();
        config.set(name, " 4 KiB\r\n").unwrap();
        assert_eq!(config.ring_depth, 4096, "{name}");
        assert_eq!(config.get(name).unwrap().as_deref(), Some("4096"));
    }
}

#[test]
fn a_value_that_is_set_by_name_goes_before_nccls_until_it_is_emptied() {
    let nccl = [("NCCL_IB_SL", "3")];
    let mut config = Config::default().gpu(1);
    config.set("ib_sl", "5").unwrap();
    assert_eq!(over(config.clone(), &nccl).ib_sl, 5);
    config.set("ib_sl", "").unwrap();
    config.set("gpu", "").unwrap();
    assert_eq!((config.ib_sl, config.get("gpu").unwrap()), (0, None));
    assert_eq!(over(config, &nccl).ib_sl, 3);
}

#[test]
fn a_failed_set_says_why_and_changes_nothing() {
    let mut config = Config::default().contexts(8);
    for (name, value, message) in [
        ("--contexts", "257", "--contexts is 257, but it takes 1 to 256"),
        ("contexts", "many", "contexts is `many`, but it takes a whole number"),
        ("context", "2", "gin-rt has no setting `context`; the nearest is `contexts`"),
        ("dump_dir", "/dev/null/dumps", "dump_dir is /dev/null/dumps, which cannot take files"),
    ] {
        let error = config.set(name, value).unwrap_err();
        assert!(error.to_string().starts_with(message), "{error}");
        assert_eq!(error.kind(), crate::ErrorKind::InvalidInput);
    }
    assert_eq!((config.contexts, &config.dump_dir), (8, &None));
}

#[test]
fn what_get_gives_is_taken_by_set() {
    let chosen = Config::default()
        .timeout(Duration::from_micros(1_500_001))
        .peer_timeout(Duration::from_secs(2 * 86_400))
        .proxy_cpus(ProxyCpus::List(vec![2, 4]))
        .transport(Transport::Tcp)
        .ib_failover(false)
        .ib_hca("^mlx5_1")
        .ib_pkey(0x8001)
        .trace("a trace.json")
        .seed(u64::MAX);
    let mut copy = Config::default();
    for setting in SETTINGS {
        assert_eq!(setting.variable, format!("GIN_{}", setting.name.to_uppercase()));
        copy.set(setting.name, &chosen.get(setting.name).unwrap().unwrap_or_default()).unwrap();
    }
    assert_eq!(format!("{:?}", *copy), format!("{:?}", *chosen));
}

#[test]
fn ranks_must_agree_on_some_settings_and_may_differ_in_others() {
    let compare = |other: Config| {
        let ranks = [&Config::default(), &other].map(|config| SharedSettings::of(config));
        SharedSettings::agree(ranks.iter()).map_err(|error| error.to_string())
    };
    assert_eq!(compare(Config::default().ring_depth(64).gpu(1)), Ok(()));
    assert_eq!(
        compare(Config::default().pretend_node_size(2)).unwrap_err(),
        "the ranks disagree on the size of pretend nodes (GIN_PRETEND_NODE_SIZE): rank 0 has none \
         and rank 1 has 2"
    );
}
